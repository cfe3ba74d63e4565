"""A settled bound is a bound: at any scale, after any edit, on every input size, and however the weights are tied."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import true_norm
from torch import nn
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lipreg import layer_norms, operator_norm
from lipreg.constraints import normalize_spectrum, project_after_step
from lipreg.norms import Dense

pytestmark = pytest.mark.filterwarnings("ignore:The first projection")

L2 = {
    "rescale": partial(project_after_step, bound=1, p=2),
    "clip": partial(project_after_step, bound=1, p=2, method="clip"),
    "strict": partial(project_after_step, bound=1, p=2, strict=True),
    "orthogonal": partial(project_after_step, bound=1, p=2, method="orthogonal"),
    "spectral": normalize_spectrum,
}
LAYERS = {
    "small": (partial(nn.Linear, 12, 7), (12,)),
    "wide": (partial(nn.Linear, 110, 100), (110,)),
    "convolution": (partial(nn.Conv1d, 2, 3, 3, padding=1), (2, 9)),
}
each = pytest.mark.parametrize("name", L2)
kinds = st.sampled_from(list(LAYERS))


def step(layer, optimizer, shape):
    optimizer.zero_grad()
    layer(torch.randn(4, *shape)).tanh().sum().backward()
    optimizer.step()


@each
@settings(max_examples=20)
@given(kinds, st.integers(-30, 30), st.booleans())
def test_weights_of_any_scale(name, kind, power, from_the_start):
    torch.manual_seed(power)
    make, shape = LAYERS[kind]
    layer = make()
    layer.weight.data.mul_(10.0 ** (power * from_the_start))
    with L2[name](layer, optimizer := torch.optim.SGD(layer.parameters(), 0)) as handle:
        step(layer, optimizer, shape)
        handle.settle()
        if not from_the_start:
            layer.weight.data.normal_().mul_(10.0**power)
        before = true_norm(without_bias(layer), 2, shape)
        step(layer, optimizer, shape)
    is_fixed = name == "spectral" or (name == "orthogonal" and kind != "convolution")
    norm = true_norm(without_bias(layer), 2, shape)
    assert norm == pytest.approx(1 if is_fixed else min(before, 1), rel=0.01, abs=0)


def without_bias(layer):
    layer.bias.data.zero_()  # beside it, a tiny weight would be lost in rounding
    return layer


@pytest.mark.parametrize("name", ["rescale", "spectral"])
def test_a_layer_that_weight_decay_takes_to_nothing(name):
    layer = nn.Linear(4, 4)
    with L2[name](layer, optimizer := torch.optim.SGD(layer.parameters(), 1, weight_decay=0.75)):
        for _ in range(100):
            optimizer.zero_grad()
            (0 * layer(torch.randn(2, 4))).sum().backward()
            optimizer.step()
    assert true_norm(layer, 2, (4,)) == pytest.approx(float(name == "spectral"), abs=1e-3)


EDITS = [
    lambda weight: weight.data[torch.randint(len(weight), (2,))].zero_(),
    lambda weight: weight.data[-1].normal_(),
    lambda weight: weight.data.view(-1)[5:6].add_(3),
    lambda weight: weight.data.copy_(weight.flatten()[torch.randperm(weight.numel())].view_as(weight).abs()),
    lambda weight: nn.init.normal_(weight),
]


@each
@settings(max_examples=15)
@given(kinds, st.lists(st.tuples(st.sampled_from(EDITS), st.booleans()), min_size=1, max_size=3))
def test_any_edit_is_settled(name, kind, edits):
    torch.manual_seed(len(edits))
    make, shape = LAYERS[kind]
    layer = make()
    layer.weight.data[-1] = 0  # so that the tracked vectors can be blind to an edit of this row
    handle = L2[name](layer, optimizer := torch.optim.SGD(layer.parameters(), 0), example_input=torch.ones(1, *shape))
    for edit, then_step in edits:
        edit(layer.weight)
        if then_step:
            step(layer, optimizer, shape)
        handle.settle()
        assert true_norm(layer, 2, shape) <= 1.01


@pytest.mark.parametrize("name", ["rescale", "clip", "strict", "spectral"])
@settings(max_examples=12)
@given(
    st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
    st.integers(1, 2),
    st.lists(st.tuples(st.integers(2, 7), st.integers(2, 7)), min_size=2, max_size=4, unique=True),
)
def test_every_input_size_that_was_seen_meets_the_bound(name, mode, stride, sizes):
    torch.manual_seed(len(sizes))
    layer = nn.Conv2d(2, 2, 3, stride, 1, padding_mode=mode)
    layer.weight.data.mul_(5)
    with L2[name](layer, optimizer := torch.optim.Adam(layer.parameters(), 0.03)):
        for size in sizes * 2:
            step(layer, optimizer, (2, *size))
    norms = [true_norm(layer, 2, (2, *size)) for size in sizes]
    assert max(norms) <= 1.01
    assert name != "spectral" or mode == "zeros" or max(norms) >= 0.99


@each
def test_complex_weights_are_refused(name):
    layer = nn.Linear(2, 2, dtype=torch.cfloat)
    for measure in (operator_norm, layer_norms):
        with pytest.raises(TypeError, match="complex"):
            measure(layer, 2)
    with pytest.raises(ValueError, match="not of a real floating-point type"):
        L2[name](layer, torch.optim.SGD(layer.parameters()))


def autoencoder():
    model = nn.Sequential(nn.Linear(9, 4), nn.Linear(4, 9))
    model[0].weight.data.mul_(5)
    model[1].weight = nn.Parameter(model[0].weight.t())
    return model


@pytest.mark.parametrize("p", [1, 2])
def test_parameters_in_one_memory_are_projected_once(p):
    model = autoencoder()
    with project_after_step(model, optimizer := torch.optim.SGD(model.parameters(), 0.1), 0.5, p):
        (-model(torch.randn(5, 9)).square().sum()).backward()
        optimizer.step()
    assert max(torch.linalg.matrix_norm(layer.weight, p).item() for layer in model) == pytest.approx(0.5, rel=1e-3)


def test_parameters_in_one_memory_are_not_normalized_twice():
    model = autoencoder()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="'0' and '1' are two parameters in the same memory"):
        normalize_spectrum(model, optimizer)
    normalize_spectrum(model, optimizer, layers="0")
    with pytest.raises(ValueError, match="'1' is under two constraints"):
        normalize_spectrum(model, optimizer, layers="1")


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "hook", [nn.utils.weight_norm, nn.utils.spectral_norm, partial(prune.l1_unstructured, name="weight", amount=0.5)]
)
@pytest.mark.parametrize("kind", ["small", "convolution"])
def test_a_weight_that_a_hook_recomputes_is_read_fresh(hook, kind):
    make, shape = LAYERS[kind]
    hook(layer := make())
    for parameter in layer.parameters():
        parameter.data.normal_()
    stale, before = layer.weight, [buffer.clone() for buffer in layer.buffers()]
    measured = operator_norm(layer, 2, shape).item()
    assert layer.weight is stale
    assert all(map(torch.equal, layer.buffers(), before))
    matrix = torch.autograd.functional.jacobian(layer.eval(), torch.zeros(shape)).view(-1, torch.Size(shape).numel())
    assert measured == pytest.approx(torch.linalg.matrix_norm(matrix, 2).item(), rel=1e-5)


@given(st.lists(st.integers(1, 4), min_size=2, max_size=3), st.integers(0, 1), st.sampled_from([1, 2, torch.inf]))
def test_a_dense_operator_heeds_its_output_axis(shape, axis, p):
    weight, operator = torch.randn(shape, dtype=torch.float64), Dense(axis)
    matrix = weight.movedim(axis, 0).flatten(1)
    u, v = torch.randn_like(matrix[:, 0]), torch.randn_like(matrix[0])
    operator.add_outer_(outer := torch.zeros_like(weight), u, v)
    found = operator.norm(weight, p), operator.apply(weight, v), operator.adjoint(weight, u), (outer * weight).sum()
    torch.testing.assert_close(found, (torch.linalg.matrix_norm(matrix, p), matrix @ v, u @ matrix, u @ matrix @ v))


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it runs the recorded kernels again on the same memory, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.namespace == "aten" and not function.is_view:
            self.calls.append((partial(function, *args, **kwargs or {}), result))
        return result

    @torch.no_grad()
    def replay(self):
        for call, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(call()), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@pytest.mark.parametrize("name", ["rescale", "clip", "spectral"])
def test_a_replayed_step_keeps_following_the_weights(name):
    model = nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 10))
    x, y = torch.randn(128, 32), torch.randint(10, (128,))
    handle = L2[name](model, optimizer := torch.optim.SGD(model.parameters(), 0.5))

    def update():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    for _ in range(3):
        update()
    with Graph() as graph:
        update()
    for replays in range(100):
        graph.replay()
        if replays == 20:
            with handle.settled():  # a checkpoint must not move the state to other memory
                pass
    assert max(layer_norms(model, 2).values()) == pytest.approx(1, abs=0.02)


def test_many_input_sizes_all_meet_the_bound_and_a_step_follows_only_four():
    layer, sizes = nn.Conv1d(2, 2, 3, 2, 1, padding_mode="reflect"), range(14, 2, -1)
    with normalize_spectrum(layer, optimizer := torch.optim.Adam(layer.parameters(), 0.03)) as handle:
        for size in sizes:
            step(layer, optimizer, (2, size))
    assert max(true_norm(layer, 2, (2, size)) for size in sizes) == pytest.approx(1, rel=0.01)
    assert len(handle.state_dict()["layers"][""]["v"]) <= 4 * 2 * 14


def test_a_fixed_number_of_iterations_catches_up_with_a_new_size():
    layer = nn.Conv1d(8, 8, 3, padding=1)
    normalize_spectrum(layer, optimizer := torch.optim.SGD(layer.parameters(), 0), iterations=1)
    for size in (4, 20):
        step(layer, optimizer, (8, size))
        assert true_norm(layer, 2, (8, size)) == pytest.approx(1, rel=0.01)


def test_a_transposed_convolution_that_is_told_its_output_size():
    class Upsampling(nn.Sequential):
        def forward(self, x):
            return self[0](x, output_size=[2 * x.shape[-1]])

    model = Upsampling(nn.ConvTranspose1d(2, 2, 3, 2, 1))
    assert layer_norms(model, 2, torch.zeros(1, 2, 1))["0"] >= true_norm(model, 2, (2, 1))


def test_a_zero_layer_that_a_relative_scale_leaves_free_stays_finite():
    layer = nn.Linear(3, 3)
    layer.weight.data.zero_()
    with pytest.warns(UserWarning, match="left free"):
        normalize_spectrum(layer, optimizer := torch.optim.SGD(layer.parameters(), 0.01), relative=True)
    for _ in range(20):
        step(layer, optimizer, (3,))
    assert 0 < layer.weight.norm() < 10


@pytest.mark.parametrize("name", ["rescale", "spectral"])
def test_weights_may_be_loaded_before_the_constraint_is_attached(name):
    layer, resumed = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 3, padding=1)
    layer.weight.data.abs_()
    with L2[name](layer, optimizer := torch.optim.SGD(layer.parameters(), 0.01)) as handle:
        step(layer, optimizer, (2, 2, 2))
    resumed.load_state_dict(layer.state_dict())
    L2[name](resumed, torch.optim.SGD(resumed.parameters())).load_state_dict(handle.state_dict())
    torch.testing.assert_close(resumed.weight, layer.weight)


def test_a_first_call_in_inference_mode():
    model = nn.Sequential(nn.Linear(3, 4), nn.Sigmoid())
    project_after_step(model, optimizer := torch.optim.SGD(model.parameters()), 1, 2, method="orthogonal", network=True)
    with torch.inference_mode():
        model(torch.ones(1, 3))
    step(model, optimizer, (3,))
    assert true_norm(model[0], 2, (3,)) == pytest.approx(4, rel=0.01)


def test_a_bounded_network_remembers_its_input_shapes_when_it_resumes():
    def attached():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.AdaptiveAvgPool1d(1))
        return model, project_after_step(model, torch.optim.SGD(model.parameters()), 1, 2, network=True)

    (model, handle), (resumed, other) = attached(), attached()
    for size in (16, 4):
        model(torch.ones(2, 1, size))
    handle.settle()
    other.load_state_dict(handle.state_dict())
    resumed(torch.ones(2, 1, 16))
    assert other.bounds == handle.bounds == {"0": pytest.approx(2)}  # the mean of four values halves a distance
