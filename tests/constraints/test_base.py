"""What both constraints owe a plain PyTorch loop."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import tracemalloc
from collections import Counter
from functools import partial

import pytest
import torch
from reference import true_norm
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils._python_dispatch import TorchDispatchMode
from training import assert_identical, loader, loss_of, small_cnn, small_cnn_like, train, true_norms

from lipreg.constraints import normalize_spectrum, project_after_step

pytestmark = pytest.mark.filterwarnings("ignore:The first projection")

L2 = {"projection": partial(project_after_step, bound=0.5, p=2), "spectral": partial(normalize_spectrum, scale=0.5)}
EVERY = L2 | {
    "l1": partial(project_after_step, bound=0.5, p=1),
    "clip": partial(project_after_step, bound=0.5, p="inf", method="clip"),
    "l2 clip": partial(project_after_step, bound=0.5, p=2, method="clip"),
    "relative": partial(project_after_step, bound=0.9, p=2, relative=True),
    "miyato": partial(normalize_spectrum, iterations=1, conv="reshape"),
}
each_l2 = pytest.mark.parametrize("constrain", L2.values(), ids=L2)
each = pytest.mark.parametrize("constrain", EVERY.values(), ids=EVERY)


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.05)


def assert_at_bound(model, names="036"):
    assert true_norms(model, 2, names) == pytest.approx(dict.fromkeys(names, 0.5), rel=1e-2)


@each
@pytest.mark.parametrize("removed", [False, True])
def test_the_model_stays_plain(constrain, removed):
    model, x = small_cnn(), torch.randn(2, 1, 6, 6)
    handle = constrain(model, optimizer := adam(model))
    train(model, optimizer)
    if removed:
        handle.remove()
        assert b"lipreg" not in pickle.dumps(model)
        assert not optimizer._optimizer_step_pre_hooks | optimizer._optimizer_step_post_hooks
    assert list(map(type, model)) == list(map(type, small_cnn()))
    assert list(model.state_dict()) == list(small_cnn().state_dict())
    model.eval()
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.export.export(model, (x,)).module()):
        assert torch.equal(other(x), model(x))


@each
def test_settling_twice_changes_nothing(constrain):
    model = small_cnn()
    handle = constrain(model, optimizer := adam(model))
    train(model, optimizer)
    handle.settle()
    before = copy.deepcopy(model)
    handle.settle()
    assert_identical(model, before)


@each
def test_a_plain_loop_resumes_exactly_and_draws_no_random_number(constrain):
    model, resumed = small_cnn(), small_cnn()
    random_state = torch.get_rng_state()
    handle = constrain(model, optimizer := adam(model))
    assert torch.equal(random_state, torch.get_rng_state())
    train(model, optimizer)
    torch.save([part.state_dict() for part in (model, optimizer, handle)], file := io.BytesIO())
    train(model, optimizer)

    other = constrain(resumed, other_optimizer := adam(resumed))
    file.seek(0)
    for part, state in zip((resumed, other_optimizer, other), torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    train(resumed, other_optimizer)
    assert_identical(resumed, model)


@each_l2
def test_a_frozen_weight_is_held_only_once_it_thaws(constrain):
    model = small_cnn()
    model[3].requires_grad_(False)
    optimizer = torch.optim.Adam([*model[:4].parameters()], 0.05)
    handle = constrain(model, optimizer)
    train(model, optimizer)
    handle.settle()
    assert all(torch.equal(model[i].weight, small_cnn()[i].weight) for i in (3, 6))
    assert "3 (frozen); 6 (in no optimizer)" in handle.summary()

    model[3].requires_grad_(True)
    optimizer.add_param_group({"params": list(model[6].parameters())})
    train(model, optimizer)
    handle.remove()
    assert_at_bound(model)


@each_l2
def test_lazy_layers(constrain):
    model = small_cnn()
    model[3], model[6] = nn.LazyConv2d(4, 3, 2, 1), nn.LazyLinear(3)
    with constrain(model, optimizer := adam(model)) as handle:
        assert "3, 6 (lazy" in handle.summary()
        train(model, optimizer)
    assert_at_bound(model)


@each_l2
def test_the_largest_input_counts(constrain):
    layer = nn.Conv1d(1, 1, 3, padding=1)
    layer.weight.data.fill_(1)
    handle = constrain(layer, torch.optim.SGD(layer.parameters()))
    for length, largest in [(2, 2), (30, 30), (3, 30), (500, 500)]:
        layer(torch.zeros(1, 1, length))
        handle.settle()
        assert true_norm(layer, 2, (1, largest)) == pytest.approx(0.5, rel=3e-3)


@each_l2
def test_a_convolution_whose_module_is_never_called(constrain):
    layer = nn.Conv1d(2, 2, 3)
    with constrain(layer, optimizer := adam(layer)):
        for _ in range(5):
            (-torch.conv1d(torch.randn(1, 2, 200), layer.weight).square().sum()).backward()
            optimizer.step()
    assert true_norm(layer, 2, (2, 200)) == pytest.approx(0.5, rel=1e-2)


def test_what_is_left_free_is_reported():
    model = nn.Sequential(
        nn.Embedding(5, 4),
        nn.Linear(4, 4),
        spectral_norm(nn.Linear(4, 4)),
        nn.BatchNorm1d(4, affine=False),
        nn.BatchNorm1d(4, track_running_stats=False),
        nn.PReLU(),
    )
    with pytest.warns(UserWarning, match="cannot be constrained: 2 .*parametrized.*, 3 .*no weight"):
        summary = project_after_step(model, adam(model), 2, 1).summary()
    assert summary == (
        "Projection keeps the l1 norm at most 2 on 1 layer(s): 1 Linear.\n"
        "Left free: 0 (select 'Embedding' to include it); 2 (its weight is already parametrized); "
        "3 (it has no weight to scale); 4 (it has no running statistics); 5 (no rule for PReLU)."
    )


@each_l2
def test_a_constraint_that_would_hold_nothing_is_refused(constrain):
    with pytest.raises(ValueError, match="no weight to constrain in LayerNorm"):
        constrain(model := nn.LayerNorm(3), adam(model))
    with pytest.raises(ValueError, match="already parametrized"):
        constrain(model := spectral_norm(nn.Linear(3, 3)), adam(model))
    with pytest.raises(ValueError, match="No optimizer updates"):
        constrain(small_cnn(), adam(small_cnn()))


def test_two_constraints_on_one_weight_are_refused_before_any_change():
    model = small_cnn()
    first = project_after_step(model, optimizer := adam(model), 100, 1, layers="6")
    with pytest.raises(ValueError, match="'6' is under two constraints"):
        normalize_spectrum(model, optimizer)
    assert_identical(model, small_cnn())
    first.remove()
    assert len(normalize_spectrum(model, optimizer).bounds) == 3


@pytest.mark.parametrize(
    "constrain",
    [
        *EVERY.values(),
        *(partial(project_after_step, bound=1, p=2, **more) for more in ({"strict": True}, {"method": "orthogonal"})),
    ],
)
def test_nan_is_reported_with_its_layer_and_step(constrain):
    model = small_cnn()
    constrain(model, optimizer := adam(model))
    train(model, optimizer)
    model[6].weight.grad[0, 0] = torch.nan
    with pytest.raises(FloatingPointError, match="layer '6' were NaN or infinite after optimizer step 8"):
        [optimizer.step() for _ in range(300)]


@each_l2
def test_an_exception_inside_the_update_leaves_feasible_weights(constrain):
    class Failing(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.add_(1)
            raise KeyboardInterrupt

    model = small_cnn()
    handle = constrain(model, optimizer := Failing(model.parameters(), {}))
    with pytest.raises(KeyboardInterrupt), handle:
        train(model, optimizer)
    assert_at_bound(model)


@each_l2
def test_an_optimizer_without_hooks_is_refused(constrain):
    model = small_cnn()
    with pytest.raises(TypeError, match="Homemade does not run torch's step hooks"):
        constrain(model, type("Homemade", (), {"param_groups": adam(model).param_groups})())


@each
def test_a_constraint_that_is_dropped_with_its_optimizer_leaves_no_claim_and_no_hook(constrain):
    model = small_cnn()
    for _ in range(2):
        constrain(model, adam(model))
    gc.collect()
    twin = small_cnn_like(model.state_dict()).float()
    for network in (model, twin):
        loss_of(network, next(iter(loader()))).backward()
    torch.testing.assert_close(model[6].weight.grad, twin[6].weight.grad, rtol=0, atol=0)


@each
def test_a_removed_constraint_still_tells_its_bounds_and_changes_nothing(constrain):
    model = small_cnn()
    with constrain(model, adam(model), example_input=torch.zeros(1, 1, 6, 6)) as handle:
        told = handle.bounds, handle.summary()
    before = model[6].weight.data.fill_(9).clone()
    handle.remove()
    assert (handle.bounds, handle.summary()) == told
    assert torch.equal(model[6].weight, before)


class Operations(TorchDispatchMode):
    """Counts the operations that run, and notes the largest tensor that any of them allocates."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = Counter(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names[function.overloadpacket.__name__] += 1
        if isinstance(result, torch.Tensor) and not any(value.alias_info for value in function._schema.returns):
            self.largest = max(self.largest, result.numel())
        return result


@each
def test_a_step_never_reads_a_value_back(constrain, monkeypatch):
    model = small_cnn()
    constrain(model, optimizer := torch.optim.SGD(model.parameters()))
    train(model, optimizer)
    batch = next(iter(loader()))
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    with Operations() as operations:
        loss_of(model, batch).backward()
        optimizer.step()
    assert operations.names["_foreach_mul_"] + operations.names["mul_"]
    assert not {"_local_scalar_dense", "nonzero", "equal", "_linalg_eigh", "lift_fresh"} & set(operations.names)


@each
def test_a_step_makes_no_weight_sized_temporary(constrain):
    layer = nn.Linear(2048, 1024)
    constrain(layer, optimizer := torch.optim.SGD(layer.parameters()))
    layer.weight.grad = torch.zeros_like(layer.weight)
    with Operations() as operations:
        optimizer.step()
    assert 0 < operations.largest < layer.weight.numel()


@pytest.mark.parametrize("name", ["l1", "miyato"])
def test_memory_is_flat_over_10_000_steps(name):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    EVERY[name](layer, optimizer := torch.optim.SGD(layer.parameters()))

    def objects_after(steps):
        for _ in range(steps):
            layer(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        return len(gc.get_objects())

    early = objects_after(400)
    assert objects_after(9600) - early < 50


@each
def test_work_grows_in_proportion_to_the_layers(constrain):
    def cost(depth):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))
        tracemalloc.start()
        with Operations() as operations, constrain(model, optimizer := torch.optim.SGD(model.parameters())):
            model(torch.ones(1, 4)).sum().backward()
            optimizer.step()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return torch.tensor([operations.names.total(), peak])

    assert (cost(30) <= 11 * cost(3)).all()


def test_a_plain_loop_does_not_import_lightning():
    code = "import sys, lipreg; lipreg.constraints, lipreg.layer_norms; print('lightning' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@each
@pytest.mark.parametrize("starts_frozen", [False, True])
def test_a_weight_that_is_frozen_between_backward_and_step_is_held(constrain, starts_frozen):
    models = small_cnn(), small_cnn()
    for model, freezes in zip(models, (False, True), strict=True):
        constrain(model.requires_grad_(not starts_frozen), optimizer := adam(model))
        for batch in loader():
            optimizer.zero_grad()
            loss_of(model.requires_grad_(), batch).backward()
            model.requires_grad_(not freezes)
            optimizer.step()
            assert model[0].weight.requires_grad != freezes
    assert_identical(*models)


@each_l2
def test_a_layer_that_is_added_during_training_is_reported(constrain):
    model = small_cnn()
    constrain(model, optimizer := adam(model))
    optimizer.add_param_group({"params": list(model.append(nn.Linear(3, 3))[-1].parameters())})
    with pytest.warns(UserWarning, match="added during training, and are left free: 7"):
        train(model, optimizer)
