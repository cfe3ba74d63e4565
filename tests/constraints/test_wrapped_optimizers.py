"""Optimizers that wrap another one, and move the weights themselves."""

import copy
from functools import partial

import pytest
import timm.optim
import torch
from torch import nn
from training import loader, loss_of, train
from twins import parametrized_twin, weights_of

from lipreg.constraints import normalize_spectrum, project_after_step

pytestmark = pytest.mark.filterwarnings("ignore:The first projection")


class Sam(torch.optim.Optimizer):
    """Climbs along the gradient, takes a second gradient there, and updates the weights from where they were."""

    def __init__(self, inner, radius=0.02):
        super().__init__(inner.param_groups[0]["params"], {})
        self.inner, self.radius = inner, radius

    @torch.no_grad()
    def first_step(self):
        parameters = self.param_groups[0]["params"]
        length = torch.cat([each.grad.flatten() for each in parameters]).norm()
        self.climbs = [(each, self.radius * each.grad / length) for each in parameters]
        for parameter, climb in self.climbs:
            parameter.add_(climb)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for parameter, climb in self.climbs:
            parameter.sub_(climb)
        self.inner.step()

    def step(self, closure):
        self.first_step()
        closure()
        self.second_step()


class Lookahead(torch.optim.Optimizer):
    """After every k-th step, goes back halfway to where the weights were k steps before."""

    def __init__(self, inner, k):
        super().__init__(inner.param_groups[0]["params"], {})
        self.inner, self.k, self.steps, self.slow = inner, k, 0, None

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        if self.steps % self.k == 0:
            fast = self.param_groups[0]["params"]
            self.slow = [old.lerp(new, 0.5) for old, new in zip(self.slow or fast, fast, strict=True)]
            for parameter, slow in zip(fast, self.slow, strict=True):
                parameter.copy_(slow)


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    for layer in model[1::2]:
        layer.weight.data.mul_(4)  # so that losing sigma would show
    return model


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.3)


@torch.no_grad()
def project(model):
    for layer in model[1::2]:
        layer.weight /= max(1, torch.linalg.matrix_norm(layer.weight, 1))


def train_with_sam(model, sam, whole_step, after_step=lambda: None):
    for batch in loader():
        sam.zero_grad()
        (closure := lambda batch=batch: loss_of(model, batch).backward())()
        if whole_step:
            sam.step(closure)
        else:
            sam.first_step()
            closure()
            sam.second_step()
        after_step()


@pytest.mark.parametrize("whole_step", [False, True])
def test_sam_is_projected_once_after_its_second_step(whole_step):
    model, by_hand, unperturbed = network(), network(), network()
    handle = project_after_step(model, sam := Sam(sgd(model)), 1, 1)
    train_with_sam(model, sam, whole_step)
    for other, radius in ((by_hand, 0.02), (unperturbed, 0)):
        project(other)
        train_with_sam(other, Sam(sgd(other), radius), whole_step, partial(project, other))
    torch.testing.assert_close(model.state_dict(), by_hand.state_dict(), rtol=0, atol=1e-12)
    assert not torch.allclose(model[1].weight, unperturbed[1].weight, atol=1e-5)
    assert handle.state_dict()["steps"] == 7


@pytest.mark.parametrize("whole_step", [False, True])
def test_sam_under_spectral_normalization_updates_the_raw_weight_from_where_it_was(whole_step):
    model = network()
    raw = copy.deepcopy(model[1].weight.detach())
    handle = normalize_spectrum(model, sam := Sam(sgd(model)), iterations=36)

    def check():
        raw.sub_(model[1].weight.grad, alpha=0.3)
        torch.testing.assert_close(model[1].weight.detach(), raw / torch.linalg.matrix_norm(raw, 2), rtol=0, atol=1e-6)

    train_with_sam(model, sam, whole_step, check)
    assert handle.state_dict()["steps"] == 7


def test_lookahead_is_projected_after_it_synchronizes():
    model, by_hand = network(), network()
    project_after_step(model, lookahead := Lookahead(sgd(model), k=2), 1, 1)
    train(model, lookahead)
    project(by_hand)
    train(by_hand, Lookahead(sgd(by_hand), k=2), after_step=partial(project, by_hand))
    assert lookahead.slow is not None
    torch.testing.assert_close(model.state_dict(), by_hand.state_dict(), rtol=0, atol=1e-12)


def test_lookahead_synchronizes_the_raw_weights_as_under_torchs_parametrization():
    model = network()
    handle = normalize_spectrum(model, lookahead := Lookahead(sgd(model), k=2), iterations=1, conv="reshape")
    twin = parametrized_twin(model, handle)
    train(model, lookahead)
    train(twin, Lookahead(sgd(twin), k=2))
    torch.testing.assert_close(weights_of(model), weights_of(twin), rtol=0, atol=1e-10)


@pytest.mark.parametrize("constrain", [partial(project_after_step, bound=1, p=2), normalize_spectrum])
def test_timms_lookahead_which_runs_no_hooks_of_its_own_stays_within_the_bound(constrain):
    model, norms = network(), []
    handle = constrain(model, lookahead := timm.optim.Lookahead(inner := sgd(model), k=2))
    train(model, lookahead, after_step=lambda: norms.append(torch.linalg.matrix_norm(model[1].weight, 2).item()))
    assert "lookahead_slow_buff" in inner.state[model[1].weight]
    assert 0.9 < min(norms) <= max(norms) < 1.01
    assert handle.state_dict()["layers"]["1"].get("gain", 3) > 2
