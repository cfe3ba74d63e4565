"""What both constraint callbacks share: at which of a Trainer's hooks to attach, settle and detach."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device, rank_zero_info
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lipreg.constraints import Constraint
from lipreg.constraints.settings import Settings
from lipreg.internals.lightning import averaged_model, is_saving_checkpoint
from lipreg.layers import LocalHook, all_layers, is_sharded, storage_of

_REFUSED_STRATEGIES = {
    "DeepSpeedStrategy": "its master weights would overwrite the constrained ones",
    "FSDPStrategy": "it shows the optimizer flat shards, and a shard's norm is not the layer's",
    "XLAFSDPStrategy": "it shows the optimizer flat shards, and a shard's norm is not the layer's",
}


class ConstraintCallback(Callback):
    """Keeps a `Constraint` attached during ``fit``. ``validate``, ``test`` and ``predict`` leave the weights alone.

    The weights are settled, which means made to meet their bounds accurately, at the end of each epoch. For a
    checkpoint or a validation at any other time they are settled and then put back, so that the number of those does
    not change the training.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings, self.p = settings, settings.p
        self._constraint: Constraint | None = None
        self._state: dict[str, Any] = {}  # from a checkpoint or from the last fit, for the next `attach`
        self._settled_state: dict[str, Any] | None = None  # matches the weights in the checkpoint being written
        self._last_modules: Mapping[str, nn.Module] | None = None  # by layer name, if `_state` is from the last fit
        self._last_bounds: dict[str, float] = {}  # keeping the detached constraint would keep its model alive
        self._summary_is_due = False  # with `network`, the layers' bounds may be known only after the first step
        self._averages: list[nn.Module] = []
        self._saving_hooks, self._validation = ExitStack(), ExitStack()

    @property
    def bounds(self) -> dict[str, float]:
        """The bound on each constrained layer, by name, once training has started."""
        return self._constraint.bounds if self._constraint else self._last_bounds

    def attach(self, model: nn.Module, optimizers: Iterable[Optimizer], example_input: Any = None) -> Constraint:
        """Start the constraint, from the state that was loaded or that the last training left."""
        constraint = Constraint(model, self.settings).attach(optimizers, example_input, self._state_for(model))
        self._constraint = constraint
        rank_zero_info(constraint.summary())
        self._summary_is_due = bool(self.settings.network) and not constraint.bounds
        return constraint

    def detach(self, model: nn.Module) -> None:
        """Detach the constraint, and keep its bounds and state for the next training."""
        if self._constraint:
            self._last_bounds = self._constraint.bounds
            self._constraint.detach()
            self._state = self._constraint.state_dict()
            self._last_modules = weakref.WeakValueDictionary({layer.name: layer.module for layer in all_layers(model)})
            self._constraint, self._averages = None, []
            self._saving_hooks.close()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        for name, reason in _REFUSED_STRATEGIES.items():
            if _is_a(trainer.strategy, name):
                raise ValueError(
                    f"{type(self).__name__} does not support {name}: {reason}. Use DDP, or FSDP2 through "
                    "ModelParallelStrategy."
                )
        # Going first lets every other callback, the learning rate finder included, see constrained weights.
        trainer.callbacks = sorted(trainer.callbacks, key=lambda c: not isinstance(c, ConstraintCallback))  # type: ignore[attr-defined]

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Some strategies load a checkpoint's weights only after this hook. The learning rate finder runs within it.
        if not trainer.strategy.restore_checkpoint_after_setup or _callbacks(trainer, "LearningRateFinder"):
            self._settle(trainer)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settle(trainer)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._validation.close()
        if self._constraint:  # a schedule may have called `strategy.setup_optimizers`
            self._constraint.follow(trainer.optimizers)
            if self._summary_is_due and self._constraint.bounds:
                self._summary_is_due = False
                rank_zero_info(self._constraint.summary())

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            return
        if self._constraint is None or trainer.is_last_batch or trainer.sanity_checking:
            self._settle(trainer)
        else:
            for copy in (None, *self._averages):
                self._validation.enter_context(self._constraint.settled(copy))

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Also with no validation or checkpoint, so that a run resumed from this point equals an uninterrupted one.
        self._settle(trainer)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        constraint = self._settle(trainer)
        for average in _averages(trainer, "StochasticWeightAveraging"):
            constraint.settle_copy(average)
        self.detach(pl_module)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._constraint:
            try:
                self._validation.close()
                self._constraint.abort()
            finally:
                self.detach(pl_module)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.detach(pl_module)

    @override
    def state_dict(self) -> dict[str, Any]:
        settled, self._settled_state = self._settled_state, None
        if not self._constraint:
            return self._state
        return settled if settled and is_saving_checkpoint() else self._constraint.state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state, self._last_modules = state_dict, None
        if self._constraint:
            self._constraint.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is attached to nothing."""
        fresh = vars(ConstraintCallback(self.settings))
        return {**vars(self), **fresh, "_last_bounds": self.bounds}

    def _settle(self, trainer: Trainer) -> Constraint:
        self._validation.close()
        if self._constraint:
            self._constraint.settle()
        else:
            model = trainer.lightning_module
            self._constraint = self.attach(model, trainer.optimizers, _example_input(trainer))
            self._averages = list(_averages(trainer, "WeightAveraging"))
            is_stock = type(model).state_dict is nn.Module.state_dict  # an override may call only the children's
            for module in (model, *self._averages, *(() if is_stock else model.children())):
                self._saving_hooks.enter_context(module.register_state_dict_post_hook(LocalHook(self._save_settled)))
        for average in self._averages:
            self._constraint.settle_copy(average)
        return self._constraint

    def _save_settled(self, module: nn.Module, entries: dict[str, Any], prefix: str, metadata: object) -> None:
        """A ``state_dict`` hook that puts settled copies of the weights in a checkpoint.

        It ignores other calls of ``state_dict``: they may come at every step, or on one rank while settling needs all.
        """
        if self._constraint and is_saving_checkpoint():
            with self._constraint.settled(module if module in self._averages else None) as changed:
                blocks = set(map(storage_of, changed))
                for key, value in entries.items():
                    if isinstance(value, Tensor) and value.layout == torch.strided and storage_of(value) in blocks:
                        entries[key] = value.clone()
                if module not in self._averages:
                    self._settled_state = self._constraint.state_dict()

    def _state_for(self, model: nn.Module) -> dict[str, Any]:
        """The state to start from. That of the last fit is kept only for modules which have not been replaced since."""
        if self._last_modules is None:
            return self._state
        same = {layer.name for layer in all_layers(model) if self._last_modules.get(layer.name) is layer.module}
        layers = {name: state for name, state in self._state["layers"].items() if name in same}
        return self._state | {"layers": layers} if layers else {}


def _is_a(instance: object, name: str) -> bool:
    """``isinstance`` by name, as the ``lightning`` and ``pytorch_lightning`` packages each have their own classes."""
    return any(cls.__name__ == name for cls in type(instance).__mro__)


def _callbacks(trainer: Any, kind: str) -> list[Any]:
    return [callback for callback in trainer.callbacks if _is_a(callback, kind)]


def _averages(trainer: Trainer, kind: str) -> Iterator[nn.Module]:
    """The averaged copies of the model. An average of feasible weights need not be feasible."""
    for callback in _callbacks(trainer, kind):
        if (average := averaged_model(callback)) is not None:
            yield average.get_submodule("module") if kind == "WeightAveraging" else average


def _example_input(trainer: Trainer) -> Any:
    model = trainer.lightning_module
    # Where the model prepares its batches in these hooks, the example is raw too: the first step tells the sizes.
    hooks = (model.on_before_batch_transfer, model.transfer_batch_to_device, model.on_after_batch_transfer)
    is_raw = any(not hook.__qualname__.startswith("DataHooks.") for hook in hooks)
    if model.example_input_array is None or is_raw or any(map(is_sharded, model.parameters())):
        return None
    example = move_data_to_device(trainer.precision_plugin.convert_input(model.example_input_array), model.device)
    return tuple(example) if isinstance(example, list) else example
