import math
import weakref
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

from lipreg import functional, layer_norms
from lipreg.functional import complexity, weights


def mlp(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).double()


def by_numpy(model, x, y):
    matrices = [layer.weight.detach().numpy() for layer in model[::2]]
    l1, l2, linf, frobenius = (np.array([np.linalg.norm(a, p) for a in matrices]) for p in (1, 2, np.inf, "fro"))
    l1_2 = np.array([np.linalg.norm(np.abs(a).sum(1)) for a in matrices])
    h = np.array([len(a) for a in matrices])
    z = model(x).detach().numpy()
    margins = np.array([row[label] - np.delete(row, label).max() for row, label in zip(z, y.numpy(), strict=True)])
    gamma = np.percentile(margins[margins > 0], 10)
    rho = sum(p.numel() for p in model.parameters())
    return {
        "l2": (frobenius**2).sum(),
        "darc1": np.abs(z).sum(0).max() / len(z),
        "lcnn": (z**2).sum() / len(z),
        "jacobian": np.mean([torch.autograd.functional.jacobian(model, row).square().sum().item() for row in x]),
        "margin": np.percentile(margins, 10),
        "positive_margin": gamma,
        "stable_rank": (frobenius**2 / l2**2).sum(),
    } | {
        f"log10_{name}": np.log10(value)
        for name, value in {
            "product_l1": l1.prod(),
            "product_l2": l2.prod(),
            "product_linf": linf.prod(),
            "vc": rho * np.log(rho),
            "l1_inf": linf.prod() / gamma**2,
            "frobenius": (frobenius**2).prod() / gamma**2,
            "spectral_l1_2": (l2**2).prod() * (l1_2**2 / l2**2).sum() / gamma**2,
            "spectral_frobenius": (l2**2).prod() * (h * frobenius**2 / l2**2).sum() / gamma**2,
            "normalized": (h * frobenius**2).sum() / gamma**2,
        }.items()
    }


@given(widths=st.lists(st.integers(2, 10), min_size=2, max_size=4), cut=st.integers(1, 7))
def test_every_measure_equals_its_formula(widths, cut):
    torch.manual_seed(cut)
    model, x = mlp(*widths), torch.randn(8, widths[0], dtype=torch.float64)
    y = torch.cat([model(x[:4]).argmax(1), torch.randint(widths[-1], (4,))])
    totals, _ = complexity(model, [(x[:cut], y[:cut]), (x[cut:], y[cut:])])
    assert totals == pytest.approx(by_numpy(model, x, y), rel=1e-4, abs=1e-5)


def test_many_outputs_give_a_close_jacobian_term_however_the_batches_are_cut():
    model, x = mlp(5, 8, 40), torch.randn(64, 5, dtype=torch.float64)
    whole, cut = (complexity(model, [(part, None) for part in x.split(size)]).totals["jacobian"] for size in (64, 5))
    assert whole == pytest.approx(cut)
    assert whole == pytest.approx(functional.jacobian_forward(model, x, 40)[1].item(), rel=0.05)


@pytest.mark.parametrize("at_once", [1, 2**24])
def test_layer_norms_are_close_to_the_sound_ones(monkeypatch, at_once):
    monkeypatch.setattr(weights, "_AT_ONCE", at_once)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(4),
        nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2),
        nn.Flatten(),
        nn.Linear(6 * 13 * 13, 300),
    )
    model(x := torch.randn(4, 2, 6, 6))
    norms = complexity(model, [(x, None)]).norms
    for name, p, tolerance in (("l1", 1, 1e-5), ("l2", 2, 5e-3), ("linf", "inf", 1e-5)):
        assert norms[name] == pytest.approx(layer_norms(model, p, x), rel=tolerance)
    unsized = functional.weight_norms(model)
    assert unsized.l2.tolist() == pytest.approx(list(layer_norms(model, 2).values()), rel=5e-3)
    assert unsized.width.tolist() == [4, 4, 6, 300]
    gains = model[1].weight / (model[1].running_var + 1e-5).sqrt()
    torch.testing.assert_close(unsized.frobenius[:2], torch.stack([model[0].weight.norm(), gains.norm()]))


def test_a_deep_product_does_not_overflow():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(200)))
    for layer in model:
        nn.init.constant_(layer.weight, 100.0)
    assert complexity(model).totals["log10_product_l2"] == pytest.approx(400)


def test_zero_weights_and_no_margin_give_no_nan():
    model = mlp(3, 3, 2)
    for parameter in model[2].parameters():
        nn.init.zeros_(parameter)
    totals, _ = complexity(model, [(torch.randn(4, 3).double(), torch.zeros(4).long())])
    assert not any(map(math.isnan, totals.values()))
    assert (totals["log10_product_l2"], totals["log10_frobenius"]) == (-math.inf, math.inf)


def test_one_logit_has_a_margin_too():
    logits, labels = torch.tensor([2.0, 3.0, -1.0]), torch.tensor([1.0, 0.0, 0.0])
    assert functional.margins(logits, labels).tolist() == [2, -3, 1]
    with pytest.raises(ValueError, match="one label for each of 3"):
        functional.margins(logits, labels[:2])


@pytest.mark.parametrize("targets", [torch.rand(4), torch.rand(4, 3), torch.tensor([0, 1, -100, 2]), None])
def test_targets_that_are_no_labels_give_no_margin(targets):
    totals, _ = complexity(nn.Linear(2, 3), [(torch.randn(4, 2), targets)])
    assert "jacobian" in totals
    assert not {"margin", "log10_frobenius"} & set(totals)


@given(exponent=st.sampled_from([-30, 30]) | st.integers(-30, 30), index=st.sampled_from([0, 2]))
@settings(max_examples=25)
def test_a_tiny_or_huge_layer_is_measured_as_in_float64(exponent, index):
    model, x = mlp(4, 5, 3).float(), torch.randn(8, 4)
    model[1] = nn.ReLU()
    model[2].bias.data.zero_()
    for parameter in model[index].parameters():
        parameter.data *= 10.0**exponent
    y = model(x).argmax(1)
    totals, norms = complexity(model, [(x, y)])
    reference = by_numpy(model.double(), x.double(), y)
    for name, value in reference.items():
        assert totals[name] == pytest.approx(value, rel=1e-3, abs=1e-3 * name.startswith("log10")), name
    for name, p in (("l1", 1), ("l2", 2), ("linf", math.inf)):
        true = torch.linalg.matrix_norm(model[index].weight, p).item()
        assert norms[name][str(index)] == pytest.approx(true, rel=1e-3, abs=0)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_norms_of_convolutions_and_gains_scale_with_their_weights(scale):
    model, x = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)), torch.randn(2, 2, 6, 6)
    before = functional.weight_norms(model, x)
    for layer in model:
        layer.weight.data *= scale
    after = functional.weight_norms(model, x)
    for name in ("l1", "l2", "linf", "l1_2", "frobenius"):
        torch.testing.assert_close(getattr(after, name) / scale, getattr(before, name), rtol=1e-3, atol=0)


def test_complex_weights_count_by_their_magnitude_and_get_no_operator_norm():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1, dtype=torch.cfloat))
    model[1].weight.data = torch.tensor([[3j, 4]])
    with pytest.warns(UserWarning, match=r"leaves out.*1 \(its weight is not of a real"):
        totals, norms = complexity(model)
    assert totals["l2"] == pytest.approx(25 + model[0].weight.square().sum().item())
    assert list(norms["l2"]) == ["0"]
    with pytest.raises(ValueError, match=r"nothing to measure.*not of a real"):
        complexity(model[1])


def test_embeddings_and_gains_are_named_until_they_are_selected():
    model = nn.Sequential(nn.Embedding(5, 3), nn.LayerNorm(3), nn.Linear(3, 2))
    with pytest.warns(UserWarning, match="leaves out.*Embedding.*LayerNorm"):
        assert functional.weight_norms(model).names == ["2"]
    norms = functional.weight_norms(model, layers=["Embedding", "LayerNorm"])
    assert norms.l2.tolist() == pytest.approx([torch.linalg.matrix_norm(model[0].weight, 2).item(), 1], rel=1e-4)
    assert norms.width.tolist() == [3, 3]


def test_a_weight_that_a_hook_recomputes_is_read_afresh():
    layer = prune.identity(nn.Linear(3, 3), "weight")
    layer.weight_orig.data *= 5
    assert complexity(layer).norms["l2"][""] == pytest.approx(torch.linalg.matrix_norm(layer.weight_orig, 2).item())


def test_a_cache_and_its_length_are_both_left_as_they_were():
    class Cached(nn.Linear):
        length = 0

        def forward(self, x):
            if len(x) > self.length:
                self.length = len(x)
                self.register_buffer("positions", torch.arange(len(x))[:, None])
            return super().forward(x + self.positions[: len(x)])

    model, x = Cached(2, 2), torch.randn(8, 2)
    complexity(model, [x])
    assert (model.length, list(model.buffers())) == (0, [])
    model(x[:3])
    complexity(model, [x])
    assert model.length == len(model.positions) == 3


@pytest.mark.filterwarnings("ignore:.*(torch.jit.script|leaves out)")
def test_scripted_and_lazy_parts():
    script = getattr(torch.jit, "script", lambda module: module)  # torch 2.16 can no longer script a module
    model, x = nn.Sequential(script(nn.BatchNorm1d(2)), nn.LazyLinear(3)), torch.randn(4, 2)
    assert complexity(model, [x]).totals["lcnn"] == pytest.approx(model.eval()(x).square().sum().item() / 4)
    assert model[1].in_features == 2


def test_batches_are_not_held_all_at_once_and_one_batch_is_not_taken_for_many():
    def batches():
        for _ in range(8):
            made.append(weakref.ref(x := torch.ones(4, 2)))
            assert sum(each() is not None for each in made) <= 3
            yield x

    model, made = nn.Linear(2, 2).requires_grad_(False), []
    assert complexity(model, batches()).totals["lcnn"] == pytest.approx(model(torch.ones(2)).square().sum().item())
    with pytest.raises(TypeError, match=r"Pass one batch as `\[batch\]`"):
        complexity(model, torch.ones(4, 2))


def test_a_device_without_float64_is_never_asked_for_it():
    class Apple(torch.Tensor):
        """Stands for a tensor on MPS, as does every result computed from it until `cpu` is called."""

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function == torch.Tensor.is_mps.__get__:
                return True
            if function is torch.Tensor.cpu:
                return args[0].as_subclass(torch.Tensor)
            result = super().__torch_function__(function, types, args, kwargs or {})
            assert not (isinstance(result, torch.Tensor) and result.dtype == torch.float64), function
            return result

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    x, y = torch.randn(6, 4), torch.arange(6) % 2
    reference = complexity(model, [(x, y)]).totals
    model[1].running_var = model[1].running_var.as_subclass(Apple)
    for layer in model:
        layer.weight = nn.Parameter(layer.weight.data.as_subclass(Apple))
    assert complexity(model, [(x.as_subclass(Apple), y)]).totals == pytest.approx(reference, rel=1e-5)
