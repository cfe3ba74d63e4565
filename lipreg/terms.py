"""What the mixins and the `Penalty` callback share: which terms a step has, their weighted sum, and their logging."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lipreg.checks import whole_number
from lipreg.feeding import Call, Model, output_of
from lipreg.functional import darc1_penalty, jacobian_penalty, l2_penalty, lcnn_penalty, penalized_weights
from lipreg.functional._plain_forward import forward_with_term
from lipreg.internals.lightning import logs_this_step, running_hook, trainer_of

NAMES = ("l2", "darc1", "lcnn", "jacobian")

_OF_OUTPUTS = {"darc1": darc1_penalty, "lcnn": lcnn_penalty}


class Terms:
    """The penalties of one network. For each loss, call `start`, then `forward` for each pass, and then `total`.

    Args:
        prefix: What comes before a term's name in the log.

    Attributes:
        factors: What each term of the current step is multiplied by.
    """

    def __init__(self, prefix: str = "penalty") -> None:
        self.prefix = prefix
        self.factors: dict[str, float] = {}
        self._projections = 1
        self._passes: dict[str, list[Tensor]] = {}
        self._latest: dict[str, Tensor] = {}  # each term's last value, for logging steps that skip the Jacobian
        self._steps_without_trainer = 0

    @torch.compiler.disable
    def start(self, owner: nn.Module, settings: Any, weights: Mapping[str, float]) -> None:
        """Decide this step's terms.

        Args:
            owner: The module that is being trained. The network is the owner itself, or a part of it.
            settings: Has `jacobian_projections` and `jacobian_every_n_steps`, if the Jacobian has a weight.
            weights: The penalty weights that are not zero, by name.
        """
        self.factors, self._passes = dict(weights), {}
        self._latest = {name: value for name, value in self._latest.items() if name in weights}
        if "jacobian" in weights:
            self._projections = whole_number("jacobian_projections", settings.jacobian_projections)
            every_n_steps = whole_number("jacobian_every_n_steps", settings.jacobian_every_n_steps)
            if every_n_steps > 1 and (update := self._next_update(owner)) is not None:
                self.factors["jacobian"] = weights["jacobian"] * every_n_steps
                if update % every_n_steps:
                    del self.factors["jacobian"]

    def call(self, network: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], input_name: str | None) -> Call:
        """The call with these arguments. The input among them is looked for only if the Jacobian term needs it."""
        return Call.of(network, args, kwargs, input_name) if "jacobian" in self.factors else Call(args, kwargs)

    def forward(self, owner: nn.Module, network: nn.Module, run: Model, call: Call) -> Any:
        """Make the call by way of `run`, which is the network or its `forward`, and keep the terms of this pass."""
        result = self._jacobian_pass(owner, network, run, call) if "jacobian" in self.factors else call.run(run)
        if "darc1" in self.factors or "lcnn" in self.factors:
            self._keep_output_terms(result)
        return result

    @torch.compiler.disable
    def total(self, owner: nn.Module, network: nn.Module) -> Tensor | None:
        """Log the terms and return their weighted sum, if there are any. Each is averaged over the passes."""
        passes, self._passes = self._passes, {}
        terms = {name: each[0] if len(each) == 1 else torch.stack(each).mean() for name, each in passes.items()}
        if "l2" in self.factors:
            terms["l2"] = l2_penalty(weight for weight in penalized_weights(network) if weight.requires_grad)
        self._log(owner, terms)
        weighted = [self.factors[name] * terms[name] for name in NAMES if name in terms]
        return sum(weighted[1:], weighted[0]) if weighted else None

    def discard(self) -> None:
        """Free the graphs of forward passes for which `total` was never called, as after an exception."""
        self._passes = {}

    def _next_update(self, owner: nn.Module) -> int | None:
        """The number of the update that this step is part of, or None in evaluation, which gets every term."""
        if not torch.is_grad_enabled():
            return None
        if trainer := _running_trainer(owner):
            # `global_step` adds up the steps of all optimizers, so one of them might never meet a multiple of n.
            update = trainer.global_step if len(trainer.optimizers) == 1 else trainer.fit_loop.total_batch_idx
            return update if trainer.training else None
        if not owner.training:
            return None
        self._steps_without_trainer += 1
        return self._steps_without_trainer - 1

    @torch.compiler.disable
    def _jacobian_pass(self, owner: Any, network: nn.Module, run: Model, call: Call) -> Any:
        generator = None
        if trainer := _running_trainer(owner):
            position = (trainer.current_epoch, trainer.fit_loop.batch_idx, trainer.global_rank)
            generator = torch.Generator(owner.device).manual_seed(hash(position))
        term = partial(jacobian_penalty, projections=self._projections, generator=generator)
        result, value = forward_with_term(network, call, term, run)
        self._passes.setdefault("jacobian", []).append(value)
        return result

    @torch.compiler.disable
    def _keep_output_terms(self, result: Any) -> None:
        for name, term in _OF_OUTPUTS.items():
            if name in self.factors:
                self._passes.setdefault(name, []).append(term(output_of(result)))

    def _log(self, owner: Any, terms: dict[str, Tensor]) -> None:
        """Log on logging steps and an epoch's first and last batch only: `log` costs more than most penalties do."""
        trainer = _running_trainer(owner)
        if trainer is None or running_hook(owner) not in ("training_step", "on_before_backward"):
            return
        self._latest |= {name: term.detach() for name, term in terms.items()}
        if logs_this_step(trainer) or trainer.fit_loop.batch_idx == 0 or trainer.is_last_batch:
            for name, value in self._latest.items():
                owner.log(f"{self.prefix}/{name}", value, on_step=True, on_epoch=False)


def _running_trainer(module: nn.Module) -> Trainer | None:
    """The Trainer that is running the module now, if any. Fabric sets a stand-in, which has no `state`."""
    trainer = trainer_of(module) if hasattr(type(module), "trainer") else None
    return trainer if hasattr(trainer, "state") and trainer.state.status == "running" else None  # type: ignore[union-attr]
