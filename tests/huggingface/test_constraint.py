"""The constraints in Hugging Face's Trainer. Norms come from decompositions of the stored weights."""

import copy
import gc
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from ranks import on_two_ranks
from safetensors.torch import load_file
from torch import nn
from training import assert_identical

from lipreg import LipschitzProjection, SpectralNormalization
from lipreg.huggingface import adapt

X = torch.randn(16, 70, generator=torch.Generator().manual_seed(0))
ROWS = [{"x": x, "labels": (x[0] > 0).long()} for x in X]
STORED = Path(__file__).parent / "stored" / "format-1"


@pytest.fixture(autouse=True, scope="module")
def quick_garbage_collection():
    """Each `train` collects garbage, which would take most of the time if it had to search every imported module."""
    gc.freeze()
    yield
    gc.unfreeze()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.head = nn.Linear(70, 70), nn.Linear(70, 2)

    def forward(self, x, labels):
        logits = self.head(self.hidden(x).tanh())
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def norms(state):
    return {name: torch.linalg.matrix_norm(state[f"{name}.weight"].double(), 2).item() for name in ("hidden", "head")}


START = norms(Net().state_dict())


def projection():
    return LipschitzProjection(1.2, 2, relative=True)


def lagging():
    """One Lanczos step cannot follow this learning rate, so only settled weights have the right norms."""
    return SpectralNormalization(scale=1.2, relative=True, iterations=1)


each_constraint = pytest.mark.parametrize("constraint", [projection, lagging])


def is_settled(state, constraint=lagging):
    least = 0.99 if constraint is lagging else 0.5
    return all(least < norm / (1.2 * START[name]) < 1.01 for name, norm in norms(state).items())


def trainer(*callbacks, folder="run", **options):
    defaults = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 16,
        "learning_rate": 0.05,
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
    }
    arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **defaults | options)
    return transformers.Trainer(Net(), arguments, train_dataset=ROWS, eval_dataset=ROWS, callbacks=list(callbacks))


def trained(*callbacks, resume=None, **options):
    (runner := trainer(*callbacks, **options)).train(resume)
    return runner


def on(event, action):
    """A user's callback."""
    return type("Callback", (transformers.TrainerCallback,), {event: lambda _, *args, **kwargs: action(*args)})()


def evaluated_states(model):
    states = []

    def record(head, args):
        if not head.training:
            states.append({name: weight.detach().clone() for name, weight in model.named_parameters()})

    model.head.register_forward_pre_hook(record)
    return states


def saved_states(pattern="run/checkpoint-*"):
    return [load_file(folder / "model.safetensors") for folder in sorted(Path().glob(pattern))]


def has_hooks(runner):
    hooks = [getattr(runner.model, f"_{kind}_pre_hooks") for kind in ("forward", "state_dict", "load_state_dict")]
    return any(hooks) or bool(runner.optimizer.optimizer._optimizer_step_post_hooks)


@pytest.mark.parametrize("accumulation", [1, 3])
def test_it_equals_a_projection_by_hand_after_each_update(accumulation):
    def project(*_):
        for layer in (reference.model.hidden, reference.model.head):
            layer.weight.data /= max(1, layer.weight.abs().sum(1).max().item() / 3)

    options = {"gradient_accumulation_steps": accumulation, "optim": "sgd", "learning_rate": 0.5}
    reference = trainer(on("on_train_begin", project), on("on_optimizer_step", project), **options)
    reference.train()
    runner = trained(adapt(callback := LipschitzProjection(3, "inf")), **options)
    torch.testing.assert_close(runner.model.state_dict(), reference.model.state_dict())
    assert callback.bounds == {"hidden": 3, "head": 3}
    assert not has_hooks(runner)


def test_it_equals_torchs_spectral_norm_under_accumulation_and_clipping():
    options = {"gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.5}
    reference = trainer(**options)
    nn.utils.parametrizations.spectral_norm(reference.model.head, n_power_iterations=50)
    reference.train()
    runner = trained(adapt(SpectralNormalization(layers="head")), **options)
    torch.testing.assert_close(runner.model.head.weight, reference.model.head.weight, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("constraint", "asks"),
    [
        (projection, "arguments"),
        (lagging, "arguments"),
        (lagging, "earlier"),
        (lagging, "later"),
        (lagging, "on_log"),
        (lagging, "by hand"),
    ],
)
def test_every_look_sees_settled_weights_and_changes_nothing(constraint, asks):
    def ask(args, state, control):
        control.should_evaluate = control.should_save = state.global_step < 8

    def by_hand(args, state, control):
        if state.global_step % 2:
            runner.evaluate()
        runner.save_model(f"run/checkpoint-{state.global_step}")

    callbacks, options = [adapt(constraint())], {"logging_steps": 1}
    if asks == "arguments":
        options |= {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    else:
        other = on("on_log" if asks == "on_log" else "on_step_end", by_hand if asks == "by hand" else ask)
        callbacks.insert(asks == "later", other)
    runner = trainer(*callbacks, eval_on_start=True, **options)
    evaluated = evaluated_states(runner.model)
    runner.train()
    assert len(evaluated) >= 5
    assert len(saved := saved_states()) >= 7
    assert all(is_settled(state, constraint) for state in [*evaluated, *saved, runner.model.state_dict()])
    assert_identical(runner.model, trained(adapt(constraint())).model)


def test_the_weights_would_not_be_right_without_settling():
    states = []
    runner = trainer(
        on("on_step_end", lambda *_: states.append(is_settled(runner.model.state_dict()))), adapt(lagging())
    )
    runner.train()
    assert not all(states)


@pytest.mark.parametrize(("constraint", "resume"), [(projection, "run/checkpoint-4"), (lagging, True)])
def test_resuming_equals_not_having_stopped(constraint, resume):
    whole = trained(adapt(first := constraint()), save_strategy="epoch")
    shutil.rmtree("run/checkpoint-8")
    assert_identical(trained(adapt(second := constraint()), resume=resume).model, whole.model)
    assert second.bounds == first.bounds


def test_two_constraints_share_the_file_and_resume_within_an_epoch():
    def constraints():
        return [LipschitzProjection(1.2, 2, relative=True, layers="hidden"), SpectralNormalization(layers="head")]

    whole = trained(*map(adapt, first := constraints()), save_strategy="steps", save_steps=3)
    resumed = trained(*map(adapt, second := constraints()), resume="run/checkpoint-3")
    assert [each.bounds for each in second] == [each.bounds for each in first]
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0.01)


def test_the_stored_format_is_read_and_others_are_refused():
    trained(save_strategy="epoch", num_train_epochs=1)
    with pytest.warns(UserWarning, match="has no state for LipschitzProjection"):
        trained(adapt(projection()), resume=True)
    shutil.copy(STORED / "lipreg.pt", path := "run/checkpoint-4/lipreg.pt")
    assert is_settled(trained(adapt(lagging()), resume=True).model.state_dict())
    torch.save({"version": 2}, path)
    with pytest.raises(ValueError, match="newer release"):
        trained(adapt(projection()), resume=True)
    torch.save({"version": SimpleNamespace()}, path)
    with pytest.raises(pickle.UnpicklingError):
        trained(adapt(projection()), resume=True)


@each_constraint
def test_a_second_training_keeps_the_bounds(constraint):
    runner = trained(adapt(callback := constraint()))
    bounds = callback.bounds
    runner.train()
    assert callback.bounds == bounds
    assert is_settled(runner.model.state_dict(), constraint)


def test_a_new_model_gets_bounds_of_its_own():
    runner = trained(adapt(callback := projection()))
    runner.model_init = lambda: copy.deepcopy(runner.model)
    runner.train()
    assert callback.bounds == pytest.approx({name: 1.2**2 * norm for name, norm in START.items()}, rel=0.01)


@pytest.mark.parametrize(
    ("constraint", "then"),
    [(projection, "save"), (lagging, "save"), (lagging, "call"), (lagging, "train"), (lagging, "resume")],
)
def test_after_an_exception_the_next_use_finds_settled_weights(constraint, then):
    def interrupt(args, state, control):
        if state.global_step == 6:
            runner.remove_callback(interrupter)
            raise KeyboardInterrupt

    runner = trainer(adapt(constraint()), interrupter := on("on_optimizer_step", interrupt), save_strategy="epoch")
    with pytest.raises(KeyboardInterrupt):
        runner.train()
    if then == "save":
        runner.save_model("saved")
        assert is_settled(*saved_states("saved"), constraint)
    if then in ("save", "call"):
        runner.model(**ROWS[0])
    else:
        runner.train(then == "resume")
    assert not has_hooks(runner)
    assert is_settled(runner.model.state_dict(), constraint)
    if then == "resume":
        assert_identical(runner.model, trained(adapt(constraint())).model)


@pytest.mark.parametrize("then", ["save", "another trainer"])
def test_after_an_exception_several_constraints_let_go(then):
    def constraints():
        return [adapt(SpectralNormalization(layers=name)) for name in START]

    first = trainer(*constraints(), on("on_optimizer_step", lambda *_: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        first.train()
    if then == "save":
        first.save_model("saved")
    else:
        transformers.Trainer(first.model, first.args, train_dataset=ROWS, callbacks=constraints()).train()
    assert norms(first.model.state_dict()) == pytest.approx({"hidden": 1, "head": 1}, rel=0.01)


@each_constraint
def test_the_best_model_is_loaded_as_it_was_saved(constraint):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    runner = trained(adapt(callback := constraint()), transformers.EarlyStoppingCallback(2), **options)
    best = Path(runner.state.best_model_checkpoint)
    assert runner.state.best_global_step < runner.state.global_step < 8
    torch.testing.assert_close(dict(runner.model.state_dict()), load_file(best / "model.safetensors"), rtol=0, atol=0)
    stored = torch.load(best / "lipreg.pt", weights_only=True)["constraints"][callback.state_key]
    assert callback.state_dict()["steps"] == stored["steps"] == runner.state.best_global_step


def test_a_checkpoint_on_sigterm_is_settled_and_has_the_state():
    def request(args, state, control):
        saver.jit_manager.is_checkpoint_requested = state.global_step == 1

    runner = trainer(on("on_optimizer_step", request), adapt(lagging()), enable_jit_checkpoint=True)
    (saver,) = (each for each in runner.callback_handler.callbacks if hasattr(each, "jit_manager"))
    runner.train()
    assert is_settled(*saved_states())
    assert Path("run/checkpoint-2/lipreg.pt").exists()


@each_constraint
@pytest.mark.parametrize("precision", ["bf16", "scaler"])
def test_mixed_precision(constraint, precision):
    runner = trainer(adapt(constraint()), bf16=precision == "bf16", max_grad_norm=0)
    if precision == "scaler":  # its first steps overflow, and are skipped
        runner.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=2.0**-100)
        runner.model.head.weight.register_hook(lambda gradient: gradient * 1024 / 1024)
    runner.train()
    assert precision == "bf16" or runner.accelerator.scaler.get_scale() < 2.0**127
    assert is_settled(runner.model.state_dict(), constraint)


def test_a_network_bound_under_mixed_precision():
    runner = trained(adapt(LipschitzProjection(0.25, 2, network=True)), bf16=True, num_train_epochs=1)
    assert norms(runner.model.state_dict()) == pytest.approx({"hidden": 0.5, "head": 0.5}, rel=0.01)


def test_its_hooks_do_not_break_a_compiled_graph():
    runner = trainer(adapt(projection()), num_train_epochs=1)
    runner.model.compile(backend="eager", fullgraph=True)
    runner.train()
    assert is_settled(runner.model.state_dict(), projection)


def test_a_callback_that_is_added_later_and_copied_while_it_runs():
    copies = []
    runner = trainer(on("on_step_end", lambda *_: copies.append(pickle.loads(pickle.dumps(adapted)))))
    runner.add_callback(adapted := adapt(projection()))
    runner.train()
    assert is_settled(runner.model.state_dict(), projection)
    assert_identical(trained(copies[0]).model, runner.model)


def test_two_ranks_stay_identical_and_save_settled_weights():
    def train():
        rank = os.environ["LOCAL_RANK"]
        os.environ.update(RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        AcceleratorState._reset_state(True)
        runner = trained(adapt(lagging()), save_strategy="steps", save_steps=1, ddp_backend="gloo")
        assert runner.args.world_size == 2
        return runner.model.state_dict()

    torch.testing.assert_close(*on_two_ranks(train), rtol=0, atol=0)
    assert [is_settled(state) for state in saved_states()] == [True] * 4


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("is_deepspeed_enabled", "DeepSpeed: its master weights"),
        ("is_fsdp_enabled", "FSDP1: it shows the optimizer flat shards"),
        ("lomo", "LOMO"),
        ("schedule_free_adamw", "schedule-free"),
    ],
)
def test_what_is_not_supported_is_refused(setup, reason, monkeypatch):
    """These need other hardware or packages, so the Trainer only claims to use them."""

    def claim(*_):
        if setup.startswith("is_"):
            setattr(runner, setup, True)
            monkeypatch.setattr(runner.accelerator.state, "fsdp_plugin", SimpleNamespace(fsdp_version=1), raising=False)
        else:
            runner.args.optim = transformers.training_args.OptimizerNames(setup)

    (runner := trainer(on("on_train_begin", claim))).add_callback(adapt(projection()))
    with pytest.raises(ValueError, match=reason):
        runner.train()


@pytest.mark.parametrize("wrong", [LipschitzProjection, transformers.TrainerCallback()])
def test_adapt_refuses_anything_else(wrong):
    with pytest.raises(TypeError, match="adapt takes an instance"):
        adapt(wrong)


def test_adapt_is_reached_without_importing_transformers():
    code = "import lipreg, sys; lipreg.huggingface.adapt; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
