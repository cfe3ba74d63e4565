"""The callback against the mixins, which `test_mixins.py` holds to a hand-written loop."""

import copy
import inspect
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from ranks import gathered, on_two_ranks
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from training import Steps, loader, small_cnn, trainer

from lipreg import DARC1Mixin, JacobianMixin, L2Mixin, LCNNMixin, Penalty
from lipreg.functional import jacobian_forward

WEIGHTS = {"l2": 0.01, "darc1": 0.02, "lcnn": 0.03, "jacobian": 0.2}


class Recording(Steps):
    """Keeps the gradients of each update, after unscaling and clipping."""

    def __init__(self):
        super().__init__()
        self.gradients = []

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr)
        optimizer.register_step_post_hook(
            lambda *args: self.gradients.append(gathered({n: p.grad.clone() for n, p in self.named_parameters()}))
        )
        return optimizer

    def train_dataloader(self):
        return loader(40)


class Unedited(Recording, L.LightningModule):
    pass


def mixed(steps=Recording, every=1, weights=WEIGHTS):
    settings = {f"{name}_weight": weight for name, weight in weights.items()} | {"jacobian_every_n_steps": every}
    return type("Mixed", (L2Mixin, DARC1Mixin, LCNNMixin, JacobianMixin, steps, L.LightningModule), settings)()


def calling(forward, package=L):
    """An unedited module whose `training_step` gets its logits from `forward(self, x)`."""

    class Calling(Recording, package.LightningModule):
        def training_step(self, batch, batch_idx):
            return {"loss": F.cross_entropy(forward(self, batch[0]), batch[1])}

    return Calling()


def gradients(model, *callbacks, **options):
    trainer(*callbacks, **{"max_epochs": 1} | options).fit(model)
    assert model.gradients
    return model.gradients


def from_yaml(**options):
    Path("fit.yaml").write_text(
        """
        trainer:
          max_epochs: 1
          accumulate_grad_batches: 2
          gradient_clip_val: 0.5
          plugins:
            class_path: lightning.pytorch.plugins.MixedPrecision
            init_args:
              precision: 16-mixed
              device: cpu
              scaler:
                class_path: torch.amp.GradScaler
                init_args: {device: cpu, init_scale: 64.0, growth_interval: 1}
          callbacks:
            - class_path: lipreg.Penalty
              init_args: {module: net, jacobian: 0.2}
        """
    )
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    defaults = quiet | {"accelerator": "cpu"} | options
    cli = LightningCLI(Unedited, trainer_defaults=defaults, args=["fit", "-c", "fit.yaml"], save_config_callback=None)
    return cli.model.gradients


def scaled():
    scaler = torch.amp.GradScaler("cpu", 64.0, growth_interval=1)
    return {"plugins": MixedPrecision("16-mixed", "cpu", scaler)}


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
@pytest.mark.parametrize("ranks", [1, 2])
def test_from_yaml_it_equals_the_mixin_under_accumulation_clipping_a_scaler_and_ddp(ranks):
    def both():
        devices = {"devices": 2, "strategy": "ddp"} if ranks == 2 else {}
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
        mixin, plain = (
            gradients(mixed(weights=weights), **options, **devices, **scaled()) for weights in ({"jacobian": 0.2}, {})
        )
        return from_yaml(**devices), mixin, plain

    for ours, mixin, plain in on_two_ranks(both) if ranks == 2 else [both()]:
        torch.testing.assert_close(ours, mixin, rtol=0, atol=1e-6)
        assert (ours[0]["net.6.weight"] - plain[0]["net.6.weight"]).abs().max() > 1e-3


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2}, {"precision": "bf16-mixed"}], ids=str)
def test_all_terms_equal_the_mixins(options, every):
    ours = gradients(Unedited(), Penalty(**WEIGHTS, jacobian_every_n_steps=every), **options)
    torch.testing.assert_close(ours, gradients(mixed(every=every), **options))


def beside_a_teacher(model, x):
    with torch.no_grad():
        model(2 * x)
    return model(x)


@pytest.mark.parametrize(
    ("forward", "module"),
    [
        (lambda model, x: model.forward(x), None),
        (lambda model, x: model(x=x), None),
        (lambda model, x: model.net(x), "net"),
        (lambda model, x: model.net.forward(x), "net"),
        (lambda model, x: (model(x) + model(x)) / 2, None),
        (beside_a_teacher, "net"),
    ],
    ids=["forward", "keyword", "network", "network's forward", "twice", "also without gradients"],
)
def test_each_way_to_call_the_network(forward, module):
    torch.testing.assert_close(gradients(calling(forward), Penalty(**WEIGHTS, module=module)), gradients(mixed()))


def test_the_pytorch_lightning_package():
    model = calling(lambda model, x: model(x), pytorch_lightning)
    torch.testing.assert_close(gradients(model, Penalty(**WEIGHTS), package=pytorch_lightning), gradients(mixed()))


@pytest.mark.parametrize("compiled", ["module", "network", "network in place"])
@pytest.mark.parametrize("weights", [WEIGHTS, {"lcnn": 0.1}], ids=["all", "lcnn"])
def test_torch_compile(compiled, weights):
    torch.compiler.reset()
    model = target = Unedited()
    if compiled == "module":
        target = torch.compile(model, backend="aot_eager")
    elif compiled == "network":
        model.net = torch.compile(model.net, backend="aot_eager")
    else:
        model.net.compile(backend="aot_eager")
    trainer(Penalty(**weights, module="net", jacobian_every_n_steps=2), max_epochs=1).fit(target, None, loader(8))
    expected = gradients(mixed(every=2, weights=weights))
    torch.testing.assert_close(*([list(each.values()) for each in run] for run in (model.gradients, expected)))


@pytest.mark.parametrize("reshard", [False, True])
def test_fsdp2_equals_the_mixin_under_ddp(reshard):
    class Sharded(Unedited):
        def configure_model(self):
            from torch.distributed.fsdp import fully_shard

            for module in (self.net[3], self.net):
                fully_shard(module, mesh=self.device_mesh["data_parallel"], reshard_after_forward=reshard)

    class Twice(Sharded):
        def forward(self, x):
            return (self.net(x) + self.net(x)) / 2

    def runs():
        options, results = {"devices": 2, "accumulate_grad_batches": 2}, []
        for module, twice in ((None, False), ("net", False), ("net", True)):
            strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
            results.append(
                gradients(
                    Twice() if twice else Sharded(), Penalty(**WEIGHTS, module=module), strategy=strategy, **options
                )
            )
        return results, [gradients(mixed(), strategy="ddp", **options)] * 3

    torch.testing.assert_close(*on_two_ranks(runs)[0])


def test_ddp_that_looks_for_unused_parameters():
    def run(model, *callbacks):
        model.idle = nn.Linear(2, 2, bias=False)
        return gradients(
            model, *callbacks, devices=2, strategy="ddp_find_unused_parameters_true", accumulate_grad_batches=2
        )

    for pair in on_two_ranks(lambda: (run(Unedited(), Penalty(**WEIGHTS)), run(mixed()))):
        torch.testing.assert_close(*pair)


def test_resuming_repeats_the_run():
    def penalty():
        return Penalty(**WEIGHTS, jacobian_every_n_steps=3)

    whole = gradients(Unedited(), penalty(), ModelCheckpoint(".", "{epoch}", save_top_k=-1), max_epochs=2)
    resumed = Unedited()
    trainer(penalty(), ModelCheckpoint("later")).fit(resumed, ckpt_path="epoch=0.ckpt", weights_only=True)
    torch.testing.assert_close(resumed.gradients, whole[5:], rtol=0, atol=0)


def test_an_unedited_transformer_with_dict_batches():
    from transformers import BertConfig, BertForSequenceClassification

    class Text(Unedited):
        def __init__(self):
            super().__init__()
            config = BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
            config.update({"intermediate_size": 8, "initializer_range": 0.5})
            self.net = BertForSequenceClassification(config).train()

        def train_dataloader(self):
            tokens = torch.arange(12).view(3, 4) % 9
            return DataLoader([{"labels": tokens[:, 0] % 2, "attention_mask": tokens != 8, "input_ids": tokens}], None)

        def training_step(self, batch, batch_idx):
            return self.net(**batch).loss

    class Edited(Text):
        def training_step(self, batch, batch_idx):
            result, term = jacobian_forward(self.net, batch, 2, kwargs={"labels": batch["labels"]})
            return result.loss + 0.1 * term + 0.2 * result.logits.square().sum(1).mean()

    ours = gradients(Text(), Penalty(jacobian=0.1, lcnn=0.2, jacobian_projections=2, module="net"))
    torch.testing.assert_close(ours, gradients(Edited()), rtol=1e-4, atol=1e-4)


def test_two_networks_have_their_own_weights_and_tags():
    callbacks = Penalty(l2=0.5, module="net.0"), Penalty(l2=0.25, module="net.6")
    runner, model, start = trainer(*callbacks, max_steps=1), Unedited(), small_cnn().state_dict()
    runner.fit(model)
    (plain,) = gradients(Unedited(), max_steps=1)
    for name, factor in {"0": 1.0, "3": 0.0, "6": 0.5}.items():
        key = f"net.{name}.weight"
        torch.testing.assert_close(model.gradients[0][key], plain[key] + factor * start[f"{name}.weight"])
    expected = {f"penalty/net.{name}/l2": start[f"{name}.weight"].square().sum() for name in "06"}
    torch.testing.assert_close(runner.callback_metrics, expected)


def test_weights_follow_a_schedule_and_zero_changes_nothing():
    penalty = Penalty()
    schedule = L.pytorch.callbacks.LambdaCallback(on_train_epoch_end=lambda *args: setattr(penalty, "jacobian", 1.0))
    ours, plain = (gradients(Unedited(), *callbacks, max_epochs=2) for callbacks in ([penalty, schedule], []))
    torch.testing.assert_close(ours[:5], plain[:5], rtol=0, atol=0)
    assert not torch.allclose(ours[5]["net.6.weight"], plain[5]["net.6.weight"])


def test_the_model_stays_plain_even_in_a_copy_or_after_an_exception():
    def failing(model, x):
        assert list(inspect.signature(model.net.forward).parameters) == ["input"]
        copies.append(copy.deepcopy(model.net))
        raise KeyError

    model, penalty, copies = calling(failing), Penalty(**WEIGHTS, module="net"), []
    with pytest.raises(KeyError):
        gradients(model, penalty)
    assert "forward" not in vars(model.net)
    assert copies[0].forward.__self__ is copies[0]
    torch.testing.assert_close(gradients(Unedited(), penalty), gradients(mixed()))


def test_a_network_that_is_used_but_not_called_is_refused():
    with pytest.raises(ValueError, match=r"does not call Calling .* such as 'net'"):
        gradients(calling(lambda model, x: model.net(x)), Penalty(jacobian=0.1))


@pytest.mark.parametrize("name", ["jacobian", "lcnn"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_network_inside_a_checkpointed_region_is_refused(reentrant, name):
    model = calling(lambda model, x: checkpoint(model.net, x.requires_grad_(), use_reentrant=reentrant))
    with pytest.raises(ValueError, match="a module that contains that region"):
        gradients(model, Penalty(**{name: 0.1}, module="net"))


def test_a_network_may_be_idle_in_some_steps_but_not_in_silence_for_an_epoch(recwarn):
    def fit(first):
        model = calling(lambda m, x: m.late(m.net(x)) if m.global_step >= first else m.net(x))
        model.late = nn.Tanh()
        gradients(model, Penalty(jacobian=0.1, module="late", jacobian_every_n_steps=3))
        return any("does not call late" in str(warning.message) for warning in recwarn)

    assert not fit(first=2)
    assert fit(first=5)


def test_lbfgs_and_manual_optimization_are_sent_to_the_mixin():
    searching, manual = Unedited(), Unedited()
    searching.configure_optimizers = lambda: torch.optim.LBFGS(searching.parameters())
    manual.automatic_optimization = False
    for model, cause in ((searching, "LBFGS"), (manual, "manual optimization")):
        with pytest.raises(ValueError, match=f"{cause}.*Use a mixin"):
            gradients(model, Penalty(l2=0.1))


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (lambda: [Penalty(jacobian=-1)], "jacobian must be a number, 0 or more"),
        (lambda: [Penalty(jacobian_every_n_steps=0)], "jacobian_every_n_steps must be"),
        (lambda: [Penalty(jacobian_projections=1.5)], "jacobian_projections must be"),
        (lambda: [Penalty(module=nn.Identity())], "a submodule's name"),
        (lambda: [Penalty(module="model")], "no submodule 'model'. Choose from net, net.0"),
        (lambda: [Penalty(jacobian=1, input_name="image")], "input_name must be 'x'"),
        (lambda: [Penalty(l2=1), Penalty(lcnn=1)], "the same module"),
    ],
)
def test_bad_arguments_are_named(callbacks, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gradients(Unedited(), *callbacks())
