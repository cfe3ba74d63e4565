"""The mixins' penalties as a callback, for a LightningModule that cannot be edited."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.overrides.distributed import prepare_for_backward
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker
from typing_extensions import override

from lipreg.callbacks.network import ForwardWrapper, module_name, submodule
from lipreg.checks import abridged, number, whole_number
from lipreg.functional._graph import nodes_between
from lipreg.internals.lightning import running_hook
from lipreg.terms import NAMES, Terms

_USE_A_MIXIN = "Use a mixin, such as JacobianMixin, and add what `penalized_forward` returns to the loss."


class Penalty(Callback):
    """Add penalties to the loss that ``training_step`` returns. The gradients are those that the mixins give.

    The weights are attributes of the same names, read at each step, so they can follow a schedule. If the network is
    called several times in a step, each term is the mean over the calls that run with gradients.

    Args:
        l2: The weight of ``sum_l ||W_l||_F^2``, over the network's trainable matrices and kernels.
        darc1: The weight of ``max_k sum_i |z_ik| / m``, for the network's outputs ``z``.
        lcnn: The weight of ``sum_ik z_ik^2 / m``.
        jacobian: The weight of ``sum_i ||dz_i/dx_i||_F^2 / m``.
        module: The dotted name of the network that ``training_step`` calls. By default the LightningModule itself.
        jacobian_projections: How many random directions estimate the Jacobian term.
        jacobian_every_n_steps: Apply the Jacobian term in every n-th optimizer update only, n times as strongly.
        input_name: Which argument of the network is ``x``, where its names and sizes leave that open.

    Examples:
        >>> trainer = Trainer(callbacks=[Penalty(jacobian=0.01, module="net")], logger=False)
    """

    def __init__(
        self,
        *,
        l2: float = 0.0,
        darc1: float = 0.0,
        lcnn: float = 0.0,
        jacobian: float = 0.0,
        module: str | None = None,
        jacobian_projections: int = 1,
        jacobian_every_n_steps: int = 1,
        input_name: str | None = None,
    ) -> None:
        self.l2, self.darc1, self.lcnn, self.jacobian = l2, darc1, lcnn, jacobian
        self._weights()  # checks them
        self.module, self.input_name = module_name(module), input_name
        self.jacobian_projections = whole_number("jacobian_projections", jacobian_projections)
        self.jacobian_every_n_steps = whole_number("jacobian_every_n_steps", jacobian_every_n_steps)
        self._terms = Terms()
        self._wrapper: _PenalizedForward | None = None
        self._is_called: bool | None = None  # whether this fit has called the network; None until a term needs that

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        names = [callback.module or "" for callback in trainer.callbacks if isinstance(callback, Penalty)]  # type: ignore[attr-defined]
        if len(set(names)) < len(names):
            raise ValueError("Two Penalty callbacks have the same module. Give one of them all the weights.")
        self._terms = Terms(f"penalty/{self.module}" if self.module and len(names) > 1 else "penalty")
        self._is_called = None

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not pl_module.automatic_optimization:
            raise ValueError(f"Under manual optimization, Penalty cannot tell which loss to add to. {_USE_A_MIXIN}")
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers):
            raise ValueError(f"LBFGS reads the loss's value, which Penalty does not change. {_USE_A_MIXIN}")
        self._unwrap()
        network = submodule(pl_module, self.module)
        self._terms.start(pl_module, self, self._weights())
        if self._terms.factors.keys() - {"l2"}:
            self._wrapper = _PenalizedForward(self._terms, pl_module, network, self.input_name)

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        network = submodule(pl_module, self.module)
        if self._wrapper and not self._is_called:
            self._is_called = self._wrapper.is_called
            if not self._is_called and _depends_on(loss, network):
                raise ValueError(self._never_called(pl_module))
        if (penalty := self._terms.total(pl_module, network)) is not None:
            # Lightning has divided and scaled the loss already, and runs backward on this very tensor.
            penalty = penalty / trainer.accumulate_grad_batches
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            loss.add_(scaler.scale(penalty) if scaler else penalty)
            if getattr(trainer.model, "find_unused_parameters", False):  # DDP's search missed the penalty's graph
                prepare_for_backward(trainer.model, loss)  # type: ignore[arg-type]

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._unwrap()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unwrap()  # a module that ends the epoch from `on_train_batch_start` skips the batch's end
        if self._is_called is False:
            rank_zero_warn(self._never_called(pl_module))

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._unwrap()

    def _weights(self) -> dict[str, float]:
        return {name: weight for name in NAMES if (weight := number(name, getattr(self, name), zero=True))}

    def _never_called(self, pl_module: nn.Module) -> str:
        children = submodule(pl_module, self.module).named_children()
        names = abridged(repr(f"{self.module}.{name}" if self.module else name) for name, _ in children)
        return (
            f"`training_step` does not call {self.module or type(pl_module).__name__} with gradients on, so Penalty "
            f"sees no outputs. Set `module=` to the network that it calls{f', such as {names}' if names else ''}."
        )

    def _unwrap(self) -> None:
        if self._wrapper:
            self._wrapper.remove()
            self._terms.discard()
            self._wrapper = None


class _PenalizedForward(ForwardWrapper):
    """Passes the network's calls from ``training_step`` to the terms, for the length of one batch."""

    def __init__(self, terms: Terms, pl_module: nn.Module, network: nn.Module, input_name: str | None) -> None:
        super().__init__(network)
        self.terms, self.pl_module, self.input_name = terms, pl_module, input_name
        self.is_called = self.is_running = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        if self.is_running or running_hook(self.pl_module) != "training_step":
            if ModuleTracker().is_bw:
                raise ValueError(
                    "Penalty's network lies within a region of activation checkpointing, which repeats it during "
                    "backward. Set `module=` to a module that contains that region."
                )
            return self.__wrapped__(*args, **kwargs)
        call = self.terms.call(self.module, args, kwargs, self.input_name)
        self.is_called = self.is_running = True
        try:
            return self.terms.forward(self.pl_module, self.module, self.__wrapped__, call)
        finally:
            self.is_running = False


def _depends_on(loss: Tensor, network: nn.Module) -> bool:
    parameters = set(network.parameters())
    return any(getattr(node, "variable", None) in parameters for node in nodes_between([loss]))
