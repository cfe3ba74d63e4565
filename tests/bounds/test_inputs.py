"""Several inputs, mappings and named outputs, in `lipschitz_bound`, `certify` and `attack`."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from lipreg.bounds import attack, certify, lipschitz_bound


@dataclass
class Output:
    logits: torch.Tensor
    hidden: torch.Tensor


class Conditional(nn.Module):
    """Linear in x. Its class adds an offset, by way of operations that have no bound; its gain changes the slopes."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4)), nn.Linear(4, 3)

    def forward(self, x, kind, gain=None):
        hidden = (x if gain is None else x * gain) + self.embed(kind)
        return Output(self.head(hidden), 100 * hidden)


def spectral(matrix):
    return torch.linalg.matrix_norm(matrix, 2).item()


def test_further_arguments_are_held_fixed():
    model, x, kind, gain = Conditional(), torch.randn(1, 4), torch.tensor([2]), torch.rand(4)
    expected = pytest.approx([spectral(model.head.weight * gain)] * 2)
    for result in (
        lipschitz_bound(model, x, 2, args=(kind,), kwargs={"gain": gain}),
        lipschitz_bound(model, {"x": x, "kind": kind, "gain": gain, "labels": kind}, 2),
    ):
        assert [result.lower, result.upper] == expected


class Field(nn.Module):
    def forward(self, t, x):
        return t * x.tanh()


def test_the_input_may_follow_a_time():
    assert lipschitz_bound(Field(), torch.zeros(1, 2), 2, kwargs={"t": torch.tensor(3.0)}).upper == pytest.approx(3)


@pytest.mark.parametrize("with_gain", [False, True])
def test_each_sample_is_judged_with_its_own_further_inputs(with_gain):
    model, gain = (
        Conditional(),
        torch.tensor([[1.0, 1, 1, 1], [9, 0, 1, 2]])[[0, 1, 1, 0, 1, 0] if with_gain else [0] * 6],
    )
    batch = {"x": torch.randn(6, 4), "kind": torch.randint(5, (6,))} | ({"gain": gain} if with_gain else {})
    logits = model(**batch).logits.detach()
    batch["labels"] = y = logits.argmax(1)
    rows = (model.head.weight[y][:, None] - model.head.weight).detach() * gain[:, None]
    expected = ((logits.amax(1, keepdim=True) - logits) / rows.norm(dim=2)).nan_to_num(torch.inf).amin(1).tolist()
    loader = [{name: value[part] for name, value in batch.items()} for part in (slice(4), slice(4, 6))]
    assert certify(model, loader, 2).radii.tolist() == pytest.approx(expected, rel=1e-4)
    assert attack(model, loader, 2, steps=10).radii.tolist() == pytest.approx(expected, rel=1e-3)


class Scaled(nn.Module):
    def forward(self, x, factor):
        return x * factor.item()


def test_a_further_input_may_be_read_as_a_number():
    loader = [((torch.tensor([[1.0, 0]]), torch.tensor([factor])), torch.tensor([0])) for factor in (2.0, -1.0)]
    assert certify(Scaled(), loader, 1).radii.tolist() == pytest.approx([1, 0])


@pytest.mark.parametrize("measure", [certify, attack])
def test_tokens_are_refused_with_advice(measure):
    with pytest.raises(TypeError, match="pass their embeddings"):
        measure(nn.EmbeddingBag(5, 2), [(torch.ones(2, 3, dtype=torch.long), torch.zeros(2))], 2)
