import pytest
import torch
from torch import nn

from lipreg import layer_norms
from lipreg.layers import find_layers


@pytest.fixture
def model():
    critic = nn.Sequential(nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2), nn.Linear(2, 1))
    return nn.ModuleDict({"critic": critic, "rnn": nn.LSTM(2, 3), "attention": nn.MultiheadAttention(4, 2)})


ATTENTION = [f"attention.{role}_proj" for role in ("q", "k", "v", "out")]


@pytest.mark.parametrize(
    ("selectors", "names"),
    [
        ("Conv*", ["critic.0"]),
        (nn.Linear, ["critic.2", "attention.out_proj"]),
        ("critic.*", ["critic.0", "critic.1", "critic.2"]),
        (["critic.2", "BatchNorm*"], ["critic.1", "critic.2"]),
        ("rnn", ["rnn.weight_ih_l0", "rnn.weight_hh_l0"]),
        ("*.weight_hh*", ["rnn.weight_hh_l0"]),
        (nn.MultiheadAttention, ATTENTION),
    ],
)
def test_selectors(model, selectors, names):
    assert [layer.name for layer in find_layers(model, selectors)] == names


@pytest.mark.parametrize(
    ("selectors", "error", "message"),
    [
        ("Conv2d", ValueError, "'Conv2d' matches no layer.*Conv1d, BatchNorm1d.*critic.0"),
        ("critic", ValueError, r"write 'critic\.\*'"),
        ([], ValueError, "No layer is selected"),
        (nn.Linear(1, 1), TypeError, "an instance of Linear"),
    ],
)
def test_bad_selectors_list_what_exists(model, selectors, error, message):
    with pytest.raises(error, match=message):
        find_layers(model, selectors)


@pytest.mark.parametrize("key_size", [4, 3])
def test_attention_has_four_matrices(key_size):
    attention = nn.MultiheadAttention(4, 2, kdim=key_size)
    packed = attention.in_proj_weight
    separate = [attention.q_proj_weight, attention.k_proj_weight, attention.v_proj_weight]
    matrices = [*(separate if packed is None else packed.split(4)), attention.out_proj.weight]
    expected = [torch.linalg.matrix_norm(matrix, 2).item() for matrix in matrices]
    assert list(layer_norms(attention, 2).values()) == pytest.approx(expected)


@pytest.mark.parametrize("rnn", [nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2), nn.GRUCell(3, 4), nn.RNN(3, 4)])
def test_every_recurrent_matrix_is_found(rnn):
    expected = {name: w.abs().sum(0).max().item() for name, w in rnn.named_parameters() if w.ndim == 2}
    assert layer_norms(rnn, 1) == pytest.approx(expected)


def test_a_tied_weight_is_listed_once_under_either_name():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    assert [layer.name for layer in find_layers(model)] == [layer.name for layer in find_layers(model, "1")] == ["0"]


def test_compiling_does_not_rename_layers(model):
    assert layer_norms(torch.compile(model, backend="eager"), 1) == layer_norms(model, 1)
