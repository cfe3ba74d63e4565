import copy
import os
import pickle
import warnings

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from ranks import gathered, on_two_ranks
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lipreg import functional
from lipreg.mixins import DARC1Mixin, JacobianMixin, L2Mixin, LCNNMixin

ALL = {"l2_weight": 0.01, "darc1_weight": 0.02, "lcnn_weight": 0.03, "jacobian_weight": 0.04}
EXACT = ALL | {"jacobian_projections": 3}


class Steps:
    def __init__(self, network=None, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.network = network or nn.Sequential(nn.Flatten(), nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3))
        vars(self).update(attributes)

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, batch_idx):
        logits, penalty = self.penalized_forward(batch[0])
        return F.cross_entropy(logits, batch[1]) + penalty

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Model(Steps, L2Mixin, DARC1Mixin, LCNNMixin, JacobianMixin, L.LightningModule):
    pass


class MixinsLast(Steps, L.LightningModule, JacobianMixin, LCNNMixin, DARC1Mixin, L2Mixin):
    pass


class OtherPackage(Steps, L2Mixin, DARC1Mixin, LCNNMixin, JacobianMixin, pytorch_lightning.LightningModule):
    pass


class Manual(Model):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class Plain(Steps, L.LightningModule):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])


def loader(batch_size=8):
    x = torch.randn(32, 2, 4, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(x, x[:, 0, :3].argmax(1)), batch_size)


def trainer(package=L, **options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    return package.Trainer(**{"accelerator": "cpu", "max_epochs": 2, "logger": False} | quiet | options)


def fit(model, batch_size=8, **options):
    trainer(**options).fit(model, loader(batch_size))
    return model.state_dict()


def terms(model):
    x = loader().dataset.tensors[0]
    logits, jacobian = functional.jacobian_forward(model.eval(), x, 3)
    return {
        "l2": functional.l2_penalty(model),
        "darc1": functional.darc1_penalty(logits),
        "lcnn": functional.lcnn_penalty(logits),
        "jacobian": jacobian,
    }


def by_hand(accumulate=1, every=1):
    model = Plain()
    optimizer = model.configure_optimizers()
    for step, (x, y) in enumerate([*loader(), *loader()], 1):
        z = model(x)
        jacobian = torch.autograd.functional.jacobian(model, x, create_graph=True)
        loss = F.cross_entropy(z, y) + 0.01 * sum((model.network[i].weight ** 2).sum() for i in (1, 3))
        weight = 0 if (step - 1) // accumulate % every else 0.04 * every
        loss += (0.02 * z.abs().sum(0).max() + 0.03 * (z**2).sum() + weight * (jacobian**2).sum()) / len(x)
        (loss / accumulate).backward()
        if step % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Model, {}),
        (MixinsLast, {}),
        (Manual, {}),
        (OtherPackage, {"package": pytorch_lightning}),
        (Model, {"accumulate_grad_batches": 2}),
    ],
)
def test_training_equals_a_hand_written_loop(kind, options):
    expected = by_hand(options.get("accumulate_grad_batches", 1))
    torch.testing.assert_close(fit(kind(**EXACT), **options), expected)


@pytest.mark.parametrize(("kind", "accumulate", "every"), [(Model, 1, 3), (Model, 2, 2), (Model, 2, 3), (Manual, 1, 3)])
def test_every_nth_update_has_the_jacobian_n_times_as_strongly(kind, accumulate, every):
    state = fit(kind(**EXACT, jacobian_every_n_steps=every), accumulate_grad_batches=accumulate)
    torch.testing.assert_close(state, by_hand(accumulate, every))


def test_each_of_two_optimizers_meets_the_jacobian_in_every_nth_of_its_updates():
    class Two(Manual):
        def configure_optimizers(self):
            return [torch.optim.SGD(self.network[index].parameters()) for index in (1, 3)]

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.seen.append(bool(self.penalized_forward(batch[0])[1]))
                optimizer.step()

    fit(model := Two(seen=[], jacobian_weight=1.0, jacobian_every_n_steps=2))
    assert model.seen == [True, True, False, False] * 4


def test_without_a_trainer_training_calls_are_counted_and_evaluation_gets_the_plain_term():
    model = Model(jacobian_weight=1.0, jacobian_projections=3, jacobian_every_n_steps=2)
    x, term = loader().dataset.tensors[0], terms(model)["jacobian"].item()
    values = [model.train(training).penalized_forward(x)[1].item() / term for training in (True, False, True, True)]
    assert values == pytest.approx([2, 1, 0, 2])


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true", "scaled float16"])
def test_other_precisions_follow_float32(precision):
    options = {"precision": precision}
    if precision == "scaled float16":
        options = {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0))}
    torch.testing.assert_close(fit(Model(**EXACT), **options), by_hand(), check_dtype=False, rtol=0, atol=0.01)


def test_weight_zero_is_bit_identical_to_no_mixin():
    def with_dropout(kind):
        torch.manual_seed(0)
        return fit(kind(nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(8, 3))))

    torch.testing.assert_close(with_dropout(Model), with_dropout(Plain), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["l2", "darc1", "lcnn", "jacobian"])
def test_a_larger_weight_lowers_its_term(name):
    values = []
    for weight in (0.0, 0.03, 0.3):
        fit(model := Model(**{f"{name}_weight": weight}))
        values.append(terms(model)[name])
    assert values[0] > values[1] > values[2]


def test_l2_skips_frozen_weights():
    model = Model(l2_weight=1.0)
    model.network[1].requires_grad_(False)
    penalty = model.penalized_forward(torch.ones(1, 8))[1]
    torch.testing.assert_close(penalty, model.network[3].weight.square().sum())


def test_lbfgs_sees_one_function_within_a_step():
    class Searching(Model):
        def training_step(self, batch, batch_idx):
            self.seen.append((batch_idx, self.penalized_forward(batch[0])[1].item()))
            return super().training_step(batch, batch_idx) + self.offset.square()

        def configure_optimizers(self):  # the network stands still, so only the directions can change
            return torch.optim.LBFGS([self.offset], lr=0.1, max_iter=3)

    model = Searching(seen=[], jacobian_weight=1.0)
    model.offset = nn.Parameter(torch.ones(()))
    fit(model, max_epochs=1)
    assert len(model.seen) > len(set(model.seen)) == 4


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_directions_change_from_step_to_step():
    class Still(Model):
        def training_step(self, batch, batch_idx):
            self.seen.add(self.penalized_forward(loader().dataset.tensors[0])[1].item())

    fit(model := Still(seen=set(), jacobian_weight=1.0))
    assert len(model.seen) == 8


@pytest.mark.parametrize("every", [1, 3])
def test_a_resumed_run_is_bit_identical(every):
    first, settings = trainer(max_epochs=1), ALL | {"jacobian_every_n_steps": every}
    first.fit(Model(**settings), loader())
    first.save_checkpoint("half.ckpt")
    resumed = Model(**settings)
    torch.manual_seed(123)
    trainer().fit(resumed, loader(), ckpt_path="half.ckpt", weights_only=True)
    torch.testing.assert_close(resumed.state_dict(), fit(Model(**settings)), rtol=0, atol=0)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


@pytest.mark.parametrize(
    "body",
    [
        lambda: [nn.Flatten(), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True)],
        lambda: [nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True), nn.Flatten()],
        lambda: [Recurrent(4, 8, batch_first=True)],
    ],
    ids=["batch norm", "transformer", "lstm"],
)
def test_the_jacobian_penalty_trains(body):
    network = nn.Sequential(*body(), nn.Linear(8, 3))
    strength = 0.1 / terms(Model(copy.deepcopy(network)))["jacobian"].item()
    free, penalized = (Model(copy.deepcopy(network), jacobian_weight=weight) for weight in (0.0, strength))
    for model in (free, penalized):
        fit(model, max_epochs=4)
    assert terms(penalized)["jacobian"] < 0.8 * terms(free)["jacobian"]


@pytest.mark.parametrize("whole", [True, False], ids=["module", "network"])
@pytest.mark.parametrize("jacobian_weight", [0.0, 0.04])
def test_a_compiled_model_trains_alike(whole, jacobian_weight):
    torch.compiler.reset()
    model, eager = (Model(**ALL | {"jacobian_weight": jacobian_weight}) for _ in range(2))
    if not whole:
        model.network.compile(backend="aot_eager")
    fit(torch.compile(model, backend="aot_eager") if whole else model)
    torch.testing.assert_close(model.state_dict(), fit(eager))


class Distributed(Model):
    """Validates too, because FSDP2 leaves the root's weights gathered after a pass with no backward."""

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            from torch.distributed.fsdp import fully_shard

            for module in (self.network[1], self.network):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def validation_step(self, batch, batch_idx):
        self.penalized_forward(batch[0])


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_two_ranks_equal_one_process(sharded):
    def train(settings, **options):
        model = Distributed(**settings)
        runner = trainer(accumulate_grad_batches=2, use_distributed_sampler=False, **options)
        rows = range(int(os.environ.get("LOCAL_RANK", 0)), 32, runner.num_devices)
        runner.fit(model, DataLoader(loader().dataset, 8 // runner.num_devices, sampler=rows), loader())
        return gathered(model.state_dict())

    def strategy():
        return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1) if sharded else "ddp"

    cases = [EXACT | {"darc1_weight": 0.0}, {"l2_weight": 0.1}]  # DARC1 takes its maximum per batch
    for states in on_two_ranks(lambda: [train(case, devices=2, strategy=strategy()) for case in cases]):
        torch.testing.assert_close(states, [train(case) for case in cases])


def test_terms_are_logged_unweighted_at_the_logging_steps():
    class Frozen(Model):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.0)

    model, logger, rows = Frozen(**EXACT), CSVLogger("."), []
    logger.log_metrics = lambda metrics, step: rows.append((step, metrics))
    x, y = loader().dataset.tensors
    trainer(logger=logger, log_every_n_steps=3).fit(model, DataLoader([(x * s, y) for s in (4, 3, 1, 2)], None))
    assert [step for step, _ in rows] == [2, 5]
    for name, term in terms(model).items():
        assert rows[0][1][f"penalty/{name}"] == pytest.approx(term.item())


def test_a_logging_step_without_the_jacobian_gets_its_latest_value():
    logger, rows = CSVLogger("."), []
    logger.log_metrics = lambda metrics, step: rows.append(metrics["penalty/jacobian"])
    for every_logged in (1, 4):
        fit(Model(jacobian_weight=0.1, jacobian_every_n_steps=2), logger=logger, log_every_n_steps=every_logged)
    assert len(set(rows)) == 4
    assert rows[8:] == [rows[2], rows[6]]


def test_a_step_shared_with_validation_gets_the_true_penalty():
    class Shared(Model):
        def validation_step(self, batch, batch_idx):
            self.log("penalty", self.penalized_forward(batch[0])[1])

    model = Shared(jacobian_weight=1.0, jacobian_projections=3, jacobian_every_n_steps=4)
    (results,) = trainer().validate(model, loader(), verbose=False)
    assert results == {"penalty": pytest.approx(terms(model)["jacobian"].item())}


def test_further_arguments_reach_forward():
    class Scaled(JacobianMixin, nn.Module):
        jacobian_weight = 1.0

        def forward(self, x, scale, *, shift):
            return scale * x + shift

    outputs, penalty = Scaled().penalized_forward(torch.ones(1, 1), 3, shift=2)
    assert (outputs.item(), penalty.item()) == (5, 9)


class Named(JacobianMixin, LCNNMixin, nn.Module):
    jacobian_weight, lcnn_weight = 1.0, 10.0

    def forward(self, scale, image, labels=None):
        return {"logits": scale * image, "labels": labels}


class TakesTheDict(Named):
    def forward(self, inputs):
        return super().forward(inputs["scale"], inputs["image"], inputs["labels"])


@pytest.mark.parametrize(
    ("kind", "call", "labelled"),
    [
        (Named, lambda run, batch: run(batch, input_name="image"), False),
        (Named, lambda run, batch: run(batch, labels=batch["labels"], input_name="image"), True),
        (Named, lambda run, batch: run(**batch, input_name="image"), True),
        (Named, lambda run, batch: run(batch["image"], scale=batch["scale"]), False),
        (Named, lambda run, batch: run(*batch.values(), input_name="image"), True),
        (TakesTheDict, lambda run, batch: run(batch, input_name="image"), True),
    ],
)
@pytest.mark.parametrize("jacobian_weight", [0.0, 1.0])
def test_dicts_several_inputs_and_results_with_logits(kind, call, labelled, jacobian_weight):
    model, batch = kind(), {"scale": torch.tensor([[3.0]]), "image": torch.tensor([[2.0]]), "labels": torch.ones(1)}
    model.jacobian_weight = jacobian_weight
    result, penalty = call(model.penalized_forward, batch)
    assert (result["logits"], result["labels"] is not None) == (6, labelled)
    assert penalty == 9 * jacobian_weight + 360


@pytest.mark.parametrize("bases", [(L2Mixin, Plain), (Plain, L2Mixin)])
def test_an_unused_weight_is_reported_and_own_hooks_still_run(bases):
    class Forgetful(*bases):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.batches += 1

    class Child(Forgetful):
        pass

    model = Child(l2_weight=0.1, batches=0)
    with pytest.warns(UserWarning, match="sets l2_weight but trains without a penalty"):
        fit(model)
    assert model.batches == 8


@pytest.mark.parametrize("attributes", [{}, {"l2_weight": 0.0}], ids=["forgotten", "start of a schedule"])
def test_a_weight_that_is_only_a_hyperparameter_is_reported(attributes, recwarn):
    (model := Model(**attributes)).hparams.update(l2_weight=0.1)
    fit(model, max_steps=1)
    assert any("Set `self.l2_weight`" in str(warning.message) for warning in recwarn) == (not attributes)


def test_a_used_weight_is_not_reported():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*without a penalty")
        fit(Model(**ALL))


def test_a_weight_without_its_mixin_is_refused():
    class Partial(Steps, L2Mixin, L.LightningModule):
        jacobian_weight = 0.1

    with pytest.raises(TypeError, match="JacobianMixin is not among its bases"):
        fit(Partial())


@pytest.mark.parametrize("weight", [-1.0, float("nan"), float("inf"), "1e-3", None])
def test_a_bad_weight_is_refused(weight):
    with pytest.raises((TypeError, ValueError), match=r"lcnn_weight must be (a number, 0 or more|finite)"):
        Model(lcnn_weight=weight).penalized_forward(torch.ones(1, 8))


def test_a_trained_model_can_be_copied_and_called():
    fit(model := Model(**EXACT))
    x = torch.ones(1, 8)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(duplicate.penalized_forward(x), model.penalized_forward(x))


@pytest.mark.parametrize("setting", ["after a fit", "fabric"])
def test_a_loop_of_ones_own_gets_fresh_directions(setting):
    model, x = Model(**ALL), loader().dataset.tensors[0]
    if setting == "fabric":
        model = L.Fabric(accelerator="cpu").setup(model)
        model.mark_forward_method("penalized_forward")
        assert model.trainer.world_size == 1
    else:
        fit(model)
    assert model.penalized_forward(x)[1] != model.penalized_forward(x)[1]
