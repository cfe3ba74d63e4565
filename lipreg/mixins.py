"""Loss mixins: add penalties to your own LightningModule.

List the mixins among the bases, in any order, set their weights, and get the outputs and the
weighted sum of the penalties from one forward pass.

Example:
    >>> import lightning as L
    >>> class Model(DARC1Mixin, JacobianMixin, L.LightningModule):
    ...     darc1_weight = 1e-3
    ...     jacobian_weight = 1e-2
    ...
    ...     def training_step(self, batch, batch_idx):
    ...         x, y = batch
    ...         logits, penalty = self.penalized_forward(x)
    ...         return torch.nn.functional.cross_entropy(logits, y) + penalty
"""

import math
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lipreg.functional import (
    darc1_penalty,
    jacobian_forward,
    l2_penalty,
    lcnn_penalty,
    penalized_weights,
)


class _PenaltyMixin:
    """What the mixins share. It is no LightningModule, so it suits either Lightning package."""

    _penalties_applied = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Check after each batch that the penalties are in use.

        A plain override of the hook would be hidden by the user's own, or by the order of bases.
        """
        super().__init_subclass__(**kwargs)
        if not hasattr(cls, "on_train_batch_end"):
            return
        own_hook = vars(cls).get("on_train_batch_end")

        def on_train_batch_end(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._penalties_applied and (strengths := _strengths(self)):
                rank_zero_warn(
                    f"{type(self).__name__} sets {', '.join(f'{name}_weight' for name in strengths)} "
                    "but trains without a penalty. In `training_step`, call "
                    "`outputs, penalty = self.penalized_forward(x)` and add `penalty` to the loss."
                )
            if own_hook:
                return own_hook(self, *args, **kwargs)
            return super(cls, self).on_train_batch_end(*args, **kwargs)  # type: ignore[misc]

        cls.on_train_batch_end = on_train_batch_end

    def penalized_forward(self: Any, x: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Call the module once, and return its outputs and the weighted sum of the penalties.

        In training each term is logged, unweighted, as `penalty/<name>`: every
        `log_every_n_steps` steps, and on an epoch's first and last batch.

        Args:
            x: The batch of inputs, for which the Jacobian is taken.
            *args: Further arguments of `forward`.
            **kwargs: Its keyword arguments.
        """
        self.__dict__["_penalties_applied"] = True
        strengths = _strengths(self)
        terms = {}
        if "jacobian" in strengths:
            outputs, terms["jacobian"] = _jacobian_forward(self, x, args, kwargs)
        else:
            outputs = self(x, *args, **kwargs)
        if "l2" in strengths:
            terms["l2"] = l2_penalty(w for w in penalized_weights(self) if w.requires_grad)
        if "darc1" in strengths:
            terms["darc1"] = darc1_penalty(outputs)
        if "lcnn" in strengths:
            terms["lcnn"] = lcnn_penalty(outputs)
        if not terms:
            return outputs, torch.zeros(())
        _log(self, terms)
        first, *others = (strengths[name] * term for name, term in terms.items())
        return outputs, sum(others, first)


class L2Mixin(_PenaltyMixin):
    """Adds `l2_weight` times `sum_l ||W_l||_F^2`, over trainable weights but no biases or gains."""

    l2_weight: float = 0.0


class DARC1Mixin(_PenaltyMixin):
    """Adds `darc1_weight` times `max_k sum_i |z_ik| / m`, for logits `z`."""

    darc1_weight: float = 0.0


class LCNNMixin(_PenaltyMixin):
    """Adds `lcnn_weight` times `sum_ik z_ik^2 / m`, for logits `z`."""

    lcnn_weight: float = 0.0


class JacobianMixin(_PenaltyMixin):
    """Adds `jacobian_weight` times `sum_i ||dz_i/dx_i||_F^2 / m`.

    The term is estimated from `jacobian_projections` random directions per sample, and is exact
    once they number as many as the outputs. In a Trainer they depend only on the epoch, the batch
    and the rank: a resumed run repeats them, and so does each evaluation of an LBFGS closure.
    """

    jacobian_weight: float = 0.0
    jacobian_projections: int = 1


_MIXINS = {"l2": L2Mixin, "darc1": DARC1Mixin, "lcnn": LCNNMixin, "jacobian": JacobianMixin}


def _strengths(module: _PenaltyMixin) -> dict[str, float]:
    """The weights that are not zero. They are read at each step, so they can follow a schedule."""
    strengths = {}
    for name, mixin in _MIXINS.items():
        strength: Any = getattr(module, f"{name}_weight", 0.0)
        if not isinstance(module, mixin) and strength:
            raise TypeError(
                f"{type(module).__name__} sets {name}_weight, but {mixin.__name__} is not among its bases. Add it."
            )
        if not (hasattr(strength, "__float__") and 0 <= strength < math.inf):
            raise ValueError(f"{name}_weight must be a finite number, 0 or more, got {strength!r}.")
        if strength:
            strengths[name] = strength
    return strengths


def _running_trainer(module: Any) -> Trainer | None:
    """None in a plain loop, also after a `fit`, and under Fabric, whose stand-in for a Trainer has no state."""
    trainer = getattr(module, "_trainer", None)
    return trainer if hasattr(trainer, "state") and trainer.state.status == "running" else None  # type: ignore[union-attr]


@torch.compiler.disable
def _jacobian_forward(module: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    generator = None
    if trainer := _running_trainer(module):
        position = (trainer.current_epoch, trainer.fit_loop.batch_idx, trainer.global_rank)
        generator = torch.Generator(module.device).manual_seed(hash(position))
    return jacobian_forward(module, x, module.jacobian_projections, generator=generator, args=args, kwargs=kwargs)


@torch.compiler.disable
def _log(module: Any, terms: dict[str, Tensor]) -> None:
    """Log only where a value is likely to be read: `log` costs more than most penalties do."""
    trainer = _running_trainer(module)
    if trainer is None or module._current_fx_name != "training_step":
        return
    if trainer._logger_connector.should_update_logs or trainer.fit_loop.batch_idx == 0 or trainer.is_last_batch:
        for name, term in terms.items():
            module.log(f"penalty/{name}", term.detach(), on_step=True, on_epoch=False)
