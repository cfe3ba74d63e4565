"""`lipschitz_bound` on models as users hand them over."""

import copy
import math
import pickle

import lightning as L
import pytest
import torch
from bounds.references import ORDERS, Lambda, jacobian_norm, mlp, with_random_statistics
from torch import nn

from lipreg.bounds import lipschitz_bound
from lipreg.bounds.rules import rule
from lipreg.bounds.rules.operation import RULES
from lipreg.bounds.steps import Activation


def spectral(weight):
    return torch.linalg.matrix_norm(weight.double(), 2).item()


@pytest.mark.parametrize("p", ORDERS)
def test_lower_is_the_largest_jacobian_norm_in_the_batch(p):
    model, x = mlp(5, 9, 3, activation=nn.Tanh), torch.randn(6, 5)
    assert lipschitz_bound(model, x, p).lower == pytest.approx(max(jacobian_norm(model, row[None], p) for row in x))


@pytest.mark.parametrize("p", ORDERS)
def test_lower_comes_close_where_there_are_many_outputs(p):
    model, x = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Hardsigmoid()), torch.randn(3, 2, 7, 7)
    largest = max(jacobian_norm(model, row, p) for row in x)
    assert 0.85 * largest <= lipschitz_bound(model, x, p).lower <= largest * (1 + 1e-7)


def test_lower_is_not_raised_by_autograds_choice_at_a_tie():
    zero = Lambda(lambda x: x.amax(1) - x.max(1).values)
    assert lipschitz_bound(zero, torch.tensor([[0.0, 0, 0], [2, 2, 2]]), 2).lower == 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_the_two_ends_meet_for_a_linear_map_in_any_precision(dtype):
    layer = nn.Linear(20, 7).to(dtype)
    result = lipschitz_bound(layer, torch.randn(20), 2)
    assert result.lower <= result.upper
    assert (result.lower, result.upper) == pytest.approx([spectral(layer.weight)] * 2, rel=1e-9)


def test_rows_name_the_layers():
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.GELU(), nn.Flatten(), nn.Linear(9, 2))
    result = lipschitz_bound(model, torch.randn(2, 2, 4), "inf")
    assert [row[:2] for row in result.layers] == [("0 + 1", "conv1d + batch_norm"), ("2", "gelu"), ("4", "linear")]
    assert result.layers[2].norm == pytest.approx(model[4].weight.abs().sum(1).max().item())
    assert result.unsupported == []


def test_the_model_and_the_input_are_left_as_they_were():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 40))
    nn.utils.parametrizations.spectral_norm(model[1])
    nn.utils.spectral_norm(model[4])
    model[3].eval()
    x = torch.randn(3, 4)
    state, modes = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    before, random_state = x.clone(), torch.get_rng_state()
    assert lipschitz_bound(model, x, 2).upper < math.inf
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(x, before)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(weight.grad is None for weight in model.parameters())
    assert type(model[4].weight) is torch.Tensor


def test_hooks_that_change_the_result_count():
    layer = nn.Linear(3, 3)
    layer.register_forward_pre_hook(lambda module, args: 2 * args[0])
    layer.register_forward_hook(lambda module, args, output: 5 * output)
    assert lipschitz_bound(layer, torch.randn(1, 3), 2).upper == pytest.approx(10 * spectral(layer.weight))


def assign_data(layer, args):
    layer.weight.data = layer.gain * torch.eye(3)


def copy_in_place(layer, args):
    layer.weight.detach().copy_(layer.gain * torch.eye(3))


@pytest.mark.parametrize("hook", [assign_data, copy_in_place])
def test_a_weight_that_a_hook_recomputes_is_not_read_while_stale(hook):
    layer = nn.Linear(3, 3)
    layer.gain, stale = nn.Parameter(torch.tensor(5.0)), layer.weight.detach().clone()
    layer.register_forward_pre_hook(hook)
    result = lipschitz_bound(layer, torch.randn(1, 3), 2)
    assert (result.lower, result.upper) == pytest.approx((5, 5))
    assert torch.equal(layer.weight, stale)


@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_matter(context):
    model, x = with_random_statistics(nn.Sequential(mlp(4, 6, 3), nn.BatchNorm1d(3))), torch.randn(2, 4)
    expected = lipschitz_bound(model, x, 1)
    with context():
        assert lipschitz_bound(copy.deepcopy(model), x.clone(), 1) == expected


def test_compiled_models_are_read_as_written():
    model, x = mlp(4, 6, 3), torch.randn(2, 4)
    expected = lipschitz_bound(model, x, 2)
    assert lipschitz_bound(torch.compile(model), x, 2) == expected
    model[1].compile()
    assert lipschitz_bound(model, x, 2) == expected


class Measuring(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, x):
        return self.layer(x)

    def validation_step(self, batch, batch_idx):
        self.result = lipschitz_bound(self, batch, 2)


def test_lightning_module_alone_and_inside_validate():
    model, x = Measuring(), torch.randn(4, 3)
    alone = lipschitz_bound(model, x, 2)
    L.Trainer(barebones=True, accelerator="cpu").validate(model, torch.utils.data.DataLoader(x, 4))
    assert pickle.loads(pickle.dumps(model)).result == alone
    assert alone.lower == pytest.approx(spectral(model.layer.weight))


def test_several_outputs_count_as_one_vector():
    result = lipschitz_bound(Lambda(lambda x: {"a": 3 * x, "b": (4 * x, None)}), torch.randn(2, 3), 2)
    assert (result.lower, result.upper) == pytest.approx((5, 5))


def test_one_rule_adds_an_operation():
    model, x = Lambda(torch.erfc), torch.zeros(1, 3)
    assert lipschitz_bound(model, x, 2).unsupported == ["erfc"]
    rule("erfc")(lambda op: Activation(op.step(), -1.1284, 0))
    try:
        assert lipschitz_bound(model, x, 2).upper == pytest.approx(1.1284)
    finally:
        del RULES["erfc"]


def edit_data(x):
    y = x.clone()
    y.data.mul_(3)
    return y


@pytest.mark.parametrize(
    "model",
    [Lambda(lambda x: x if x.sum() > 0 else 9 * x), Lambda(lambda x: torch.from_numpy(x.numpy())), Lambda(edit_data)],
    ids=["branch", "numpy", "data"],
)
def test_a_model_that_cannot_be_traced_is_refused(model):
    with pytest.raises(ValueError, match=r"Cannot trace Lambda on an input of shape \(2, 3\)"):
        lipschitz_bound(model, torch.ones(2, 3), 2)
    assert model.training


def test_bad_arguments_are_named():
    layer, x = nn.Linear(3, 3), torch.ones(2, 3)
    with pytest.raises(ValueError, match="p must be"):
        lipschitz_bound(layer, x, 3)
    with pytest.raises(TypeError, match="without the targets"):
        lipschitz_bound(layer, (x, x), 2)
    with pytest.raises(TypeError, match="floating-point input"):
        lipschitz_bound(layer, x.long(), 2)
    with pytest.raises(ValueError, match="NaN"):
        lipschitz_bound(layer, x * math.nan, 2)
    with pytest.raises(ValueError, match="not initialized"):
        lipschitz_bound(nn.LazyLinear(2), x, 2)
    with pytest.raises(ValueError, match="does not depend on its input"):
        lipschitz_bound(Lambda(torch.ones_like), x, 2)
    layer.bias.data[0] = math.nan
    with pytest.raises(ValueError, match="bias holds NaN"):
        lipschitz_bound(layer, x, 2)
