import copy

import pytest
import torch
from reference import explicit_matrix
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import spectral_norm
from training import SHAPES, loader, loss_of, small_cnn, train, true_norms
from twins import parametrized_twin, weights_of

from lipreg.constraints import normalize_spectrum

MIYATO = {"iterations": 1, "conv": "reshape"}


class Decaying(torch.optim.SGD):
    """A subclass whose `super().step()` fires the hooks a second time, and which goes on after it."""

    def step(self, closure=None):
        loss = super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.data.sign(), alpha=1e-4)
        return loss


OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.Adam(parameters, 3e-3, eps=1e-4),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.9, weight_decay=1e-3),
    "subclass": lambda parameters: torch.optim.SGD([torch.zeros(1)]) and Decaying(parameters, 0.05),
}


def paired(model, make_optimizer):
    """The model under lipreg, and its twin under torch's parametrization from the same vectors."""
    optimizer = make_optimizer(model.parameters())
    handle = normalize_spectrum(model, optimizer, **MIYATO)
    twin = parametrized_twin(model, handle)
    return optimizer, handle, twin, make_optimizer(twin.parameters())


@pytest.mark.parametrize(
    ("name", "clip", "shares", "memory_format"),
    [
        ("adam", None, 1, torch.contiguous_format),
        ("sgd", 0.1, 1, torch.contiguous_format),
        ("adam", 0.1, 2, torch.channels_last),
        ("subclass", None, 1, torch.contiguous_format),
    ],
)
def test_the_published_method_follows_torch_over_200_steps(name, clip, shares, memory_format):
    model = small_cnn().double()
    model.insert(5, nn.ConvTranspose2d(4, 4, 3, padding=1).double())
    optimizer, handle, twin, twin_optimizer = paired(model.to(memory_format=memory_format), OPTIMIZERS[name])
    batches = list(loader())
    for step in range(200):
        for network, stepping in ((model, optimizer), (twin, twin_optimizer)):
            stepping.zero_grad()
            with parametrize.cached():
                losses = [loss_of(network, batches[(step + share) % 7]) for share in range(shares)]
            for loss in losses:
                loss.backward(retain_graph=True)
            if clip:
                nn.utils.clip_grad_norm_(network.parameters(), clip)
            stepping.step()
        if step == 100:
            handle.settle()
    torch.testing.assert_close(weights_of(model), weights_of(twin), rtol=0, atol=1e-10)


@pytest.mark.parametrize("scale", [1, 2.5])
def test_the_gradient_is_that_of_dividing_by_the_true_norm(scale):
    model = small_cnn().double()
    twin, batch = copy.deepcopy(model), next(iter(loader()))
    normalize_spectrum(model, torch.optim.SGD(model.parameters()), scale=scale, example_input=batch[0].double())
    loss_of(model, batch).backward()

    normalized = {}
    for name in "036":
        layer, shape = twin[int(name)], SHAPES[name]
        basis = torch.eye(len(explicit_matrix(layer, shape).T), dtype=torch.float64).view(-1, *shape)
        sigma = torch.linalg.matrix_norm((layer(basis) - layer(0 * basis)).flatten(1), 2)
        normalized[f"{name}.weight"] = scale * layer.weight / sigma
    logits = torch.func.functional_call(twin, normalized, batch[0].double())
    nn.functional.cross_entropy(logits, batch[1]).backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-5, atol=1e-7)


def test_autograd_grad_is_that_of_the_stored_weight():
    model, batch = small_cnn(), next(iter(loader()))
    normalize_spectrum(model, torch.optim.SGD(model.parameters()), example_input=batch[0])
    loss_of(model, batch).backward()
    twin = copy.deepcopy(model)
    ours, theirs = (torch.autograd.grad(loss_of(network, batch), network[6].weight) for network in (model, twin))
    torch.testing.assert_close(ours, theirs)


def test_lbfgs_sees_normalized_weights_in_every_evaluation():
    torch.manual_seed(1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    optimizer, _, twin, twin_optimizer = paired(model, lambda p: torch.optim.LBFGS(p, lr=0.2, max_iter=5))
    batch = next(iter(loader()))
    for network, stepping in ((model, optimizer), (twin, twin_optimizer)):

        def closure(network=network, stepping=stepping):
            stepping.zero_grad()
            (loss := loss_of(network, batch)).backward()
            return loss

        for _ in range(3):
            stepping.step(closure)
    torch.testing.assert_close(weights_of(model), weights_of(twin), rtol=0, atol=1e-8)


@pytest.mark.parametrize("edit", [lambda w: w.data.mul_(3), lambda w: nn.init.normal_(w)])
def test_an_edited_weight_is_the_new_raw_weight(edit):
    layer = nn.Linear(3, 4)
    layer.weight.data.mul_(10)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    handle = normalize_spectrum(layer, optimizer, iterations=3)
    edit(layer.weight)
    sigma = torch.linalg.matrix_norm(layer.weight, 2).item()
    layer(torch.randn(2, 3)).sum().backward()
    optimizer.step()
    assert handle.state_dict()["layers"][""]["gain"].item() == pytest.approx(sigma, rel=1e-3)
    edit(layer.weight)
    handle.settle()
    assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, rel=1e-4)


def test_a_weight_with_no_gradient_is_left_alone():
    model = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3), nn.Conv1d(1, 1, 3)])
    optimizer = torch.optim.AdamW(model.parameters())
    handle = normalize_spectrum(model, optimizer)
    unused = copy.deepcopy(model[1:].state_dict())
    model[0](torch.randn(2, 3)).sum().backward()
    optimizer.step()
    handle.remove()
    torch.testing.assert_close(model[1:].state_dict(), unused, rtol=0, atol=0)


def test_a_zero_weight_can_learn():
    model = small_cnn()
    model[6].weight.data.zero_()
    optimizer = torch.optim.Adam(model.parameters())
    with normalize_spectrum(model, optimizer):
        assert not model[6].weight.any()
        train(model, optimizer)
    assert true_norms(model, 2, "036") == pytest.approx(dict.fromkeys("036", 1), rel=1e-2)


def test_each_third_of_attention_follows_torch():
    attention = nn.MultiheadAttention(4, 2).double()
    thirds = [nn.Linear(4, 4).double() for _ in range(3)]
    for third, weight in zip(thirds, attention.in_proj_weight.data.chunk(3), strict=True):
        third.weight.data.copy_(weight)
        spectral_norm(third, n_power_iterations=2000)
    twin, x = copy.deepcopy(attention), torch.randn(5, 2, 4, dtype=torch.float64)
    normalize_spectrum(attention, torch.optim.SGD(attention.parameters()), layers="[qkv]_proj")
    attention(x, x, x)[0].square().sum().backward()
    packed = {"in_proj_weight": torch.cat([third.weight for third in thirds])}
    torch.func.functional_call(twin, packed, (x, x, x))[0].square().sum().backward()
    expected = torch.cat([third.parametrizations.weight.original.grad for third in thirds])
    torch.testing.assert_close(attention.in_proj_weight.grad, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scale": 0}, "scale must be a positive number"),
        ({"scale": float("inf")}, "scale must be finite"),
        ({"iterations": 0}, "from 1 to 64, got 0"),
        ({"conv": "fft"}, "'operator' or 'reshape'"),
        ({"layers": "BatchNorm2d"}, "matches no layer"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    model = small_cnn()
    with pytest.raises(ValueError, match=message):
        normalize_spectrum(model, torch.optim.SGD(model.parameters()), **arguments)


def test_a_weight_with_two_norms_is_refused():
    model = nn.Sequential(nn.Conv1d(2, 2, 3), nn.Conv1d(2, 2, 3, stride=2))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="'0' and '1' apply one weight in different ways"):
        normalize_spectrum(model, torch.optim.SGD(model.parameters()))
