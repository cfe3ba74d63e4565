"""Loss mixins: add penalties to your own LightningModule.

List the mixins among the bases, in any order, set their weights, and get the outputs and the
weighted sum of the penalties from one forward pass.

Examples:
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

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lipreg.checks import number
from lipreg.feeding import Call, read_batch
from lipreg.terms import Terms


class _PenaltyMixin:
    """What the mixins share. It is no LightningModule, so it suits either Lightning package."""

    _penalty_terms: Terms | None = None  # made by the first call of `penalized_forward`

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Make each subclass check, after every batch, that its penalty weights are in use.

        A plain `on_train_batch_end` on the mixin would be hidden by the subclass's own, or by an earlier base's.
        """
        super().__init_subclass__(**kwargs)
        if not hasattr(cls, "on_train_batch_end"):
            return
        own_hook = vars(cls).get("on_train_batch_end")

        def on_train_batch_end(self: Any, *args: Any, **kwargs: Any) -> Any:
            _warn_of_unused_weights(self)
            if own_hook:
                return own_hook(self, *args, **kwargs)
            return super(cls, self).on_train_batch_end(*args, **kwargs)  # type: ignore[misc]

        cls.on_train_batch_end = on_train_batch_end

    def penalized_forward(
        self: Any, x: Any = None, *args: Any, input_name: str | None = None, **kwargs: Any
    ) -> tuple[Any, Tensor]:
        """Call the module once, and return its result and the weighted sum of the penalties.

        The result may be a tensor, or hold one as `logits`. In training each term is logged,
        unweighted, as `penalty/<name>`: every `log_every_n_steps` steps, and on an epoch's first
        and last batch.

        Args:
            x: The batch of inputs, for which the Jacobian is taken, or a dict of `forward`'s arguments.
            *args: Further arguments of `forward`.
            input_name: The input among a dict or keywords, where their names and sizes leave it open.
            **kwargs: Keyword arguments of `forward`.
        """
        if self._penalty_terms is None:
            self.__dict__["_penalty_terms"] = Terms()
        terms, weights = self._penalty_terms, _weights(self)
        if weights or terms.factors:  # skipped with no weights, as `start` breaks a `torch.compile` graph
            terms.start(self, self, weights)
        result = terms.forward(self, self, self, _call(self, x, args, kwargs, input_name))
        penalty = terms.total(self, self) if weights else None
        return result, torch.zeros(()) if penalty is None else penalty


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

    With `jacobian_every_n_steps = n`, only every n-th optimizer update has the term, n times as
    strongly. Outside a Trainer, each call in training mode counts as an update.
    """

    jacobian_weight: float = 0.0
    jacobian_projections: int = 1
    jacobian_every_n_steps: int = 1


_MIXINS = {"l2": L2Mixin, "darc1": DARC1Mixin, "lcnn": LCNNMixin, "jacobian": JacobianMixin}


def _weights(module: _PenaltyMixin) -> dict[str, float]:
    """The weights that are not zero. They are read at each step, so they can follow a schedule."""
    weights = {}
    for name, mixin in _MIXINS.items():
        if (weight := getattr(module, f"{name}_weight", 0)) == 0:
            continue
        if isinstance(module, mixin):
            number(f"{name}_weight", weight, zero=True)
            weights[name] = weight
        elif weight:
            raise TypeError(
                f"{type(module).__name__} sets {name}_weight, but {mixin.__name__} is not among its bases. Add it."
            )
    return weights


def _warn_of_unused_weights(module: Any) -> None:
    if module._penalty_terms is None and (weights := _weights(module)):
        rank_zero_warn(
            f"{type(module).__name__} sets {', '.join(f'{name}_weight' for name in weights)} "
            "but trains without a penalty. In `training_step`, call "
            "`outputs, penalty = self.penalized_forward(x)` and add `penalty` to the loss."
        )
    for name in (f"{term}_weight" for term in _MIXINS):
        is_default = name not in vars(module) and getattr(type(module), name, None) == 0
        if is_default and getattr(module, "hparams", {}).get(name):
            rank_zero_warn(
                f"{type(module).__name__} has {name} among its hyperparameters, but the mixin reads the attribute, "
                f"which is 0. Set `self.{name}` in `__init__`."
            )


def _call(module: Any, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any], input_name: str | None) -> Call:
    """The call that the arguments of `penalized_forward` stand for."""
    if isinstance(x, Mapping) and not args and x.keys() & inspect.signature(module.forward).parameters.keys():
        call, _ = read_batch(module, {**x, **kwargs}, input_name)
        return replace(call, kwargs={**call.kwargs, **kwargs})
    if isinstance(x, Tensor | tuple | list) and not input_name:
        return Call.around(module, x, args, kwargs) if kwargs else Call((x, *args), {})
    return module._penalty_terms.call(module, args if x is None and not args else (x, *args), kwargs, input_name)
