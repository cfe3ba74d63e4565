"""Coarse arithmetic, extreme scales, and torch's process-wide settings."""

import copy
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from bounds.references import ORDERS, Lambda, mlp
from torch import nn
from torch.overrides import TorchFunctionMode

from lipreg.bounds import certify, lipschitz_bound
from lipreg.bounds.inspection import copy_to


class TF32(TorchFunctionMode):
    """Rounds the float32 operands of convolutions to ten bits, as cuDNN does by default."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if "conv" in func.__name__ and args[0].dtype == torch.float32 and not torch.compiler.is_exporting():
            args = (
                *(((each.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for each in args[:2]),
                *args[2:],
            )
        return func(*args, **kwargs or {})


def test_radii_do_not_depend_on_tf32_or_autocast():
    model, x = nn.Sequential(nn.Conv2d(3, 2, 4), nn.Flatten()), torch.randn(200, 3, 4, 4)
    logits = copy.deepcopy(model).double()(x.double()).detach()
    exact = logits.diff().abs().flatten() / model[0].weight.detach().double().diff(dim=0).norm()
    with TF32():
        assert (model(x) - logits).abs().max() > 1e-4
        with torch.autocast("cpu"):
            radii = certify(model, [(x, logits.argmax(1))], 2).radii
    assert (radii <= exact).all()
    torch.testing.assert_close(radii, exact, rtol=1e-9, atol=0)


IN_A_NEW_PROCESS = """
import os, torch, lipreg.bounds
cudnn, model, x = torch.backends.cudnn, torch.nn.Linear(2, 2), torch.ones(1, 2)
if hasattr(torch.backends, "fp32_precision"):  # whether this reaches convolutions depends on torch's version
    torch.backends.fp32_precision = "ieee"
    untouched, torch.backends.fp32_precision = cudnn.conv.fp32_precision, "none"
lipreg.bounds.lipschitz_bound(model, x, 2)
if not os.fork():
    model(x).sum().backward()
    os._exit(0)
assert os.wait()[1] == 0, "autograd fails in a fork"
if hasattr(torch.backends, "fp32_precision"):
    torch.backends.fp32_precision = "ieee"
    lipreg.bounds.lipschitz_bound(model, x, 2)
    assert cudnn.conv.fp32_precision == untouched, "TF32 was pinned"
    torch.backends.fp32_precision = "none"
cudnn.allow_tf32 = False
lipreg.bounds.certify(model, [(x, torch.zeros(1))], 2)
assert cudnn.enabled and torch.backends.mkldnn.enabled and not cudnn.allow_tf32
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_bounds_work_under_both_kinds_of_tf32_switch_and_leave_the_process_able_to_fork():
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(("first", "second"), [(1e-30, 1e-30), (1e30, 1e30), (1e-30, 1e30)])
def test_both_ends_scale_with_the_weights(first, second):
    model, x = nn.Sequential(nn.Conv1d(2, 3, 2, bias=False), nn.ReLU(), mlp(9, 4)), torch.randn(3, 2, 4)
    scaled = copy.deepcopy(model)
    scaled[0].weight.data *= first
    scaled[2][1].weight.data *= second
    p = ORDERS[(first > 1) + (second > 1)]
    plain, result = lipschitz_bound(model, x, p), lipschitz_bound(scaled, x, p)
    assert (result.lower / first / second, result.upper / first / second) == pytest.approx((plain.lower, plain.upper))


def test_complex_numbers_get_no_bound():
    layer, x = nn.Linear(2, 2, dtype=torch.cfloat), torch.ones(1, 2)
    result = lipschitz_bound(Lambda(lambda x, layer: layer(x.cfloat()).abs(), layer), x, 2)
    assert result.upper == math.inf
    assert "complex linear" in result.unsupported
    with pytest.raises(TypeError, match="Complex inputs"):
        lipschitz_bound(layer, x.cfloat(), 2)


class OnlyTheHostHasFloat64(TorchFunctionMode):
    """The meta device stands in for one of Apple's GPUs."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.to and args[0].is_meta and args[1] == torch.device("cpu"):
            assert len(args) == 2, "moved and cast in one call"
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        result = func(*args, **kwargs or {})
        assert not (isinstance(result, torch.Tensor) and result.is_meta and result.dtype == torch.float64)
        return result


def test_float64_never_reaches_a_device_that_lacks_it():
    with OnlyTheHostHasFloat64():
        there = copy_to(torch.zeros(2, dtype=torch.float64), torch.device("meta"), torch.float32)
        assert copy_to(there, torch.device("cpu"), torch.float64).dtype == torch.float64
