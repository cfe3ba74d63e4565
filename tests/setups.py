"""Train with a method in some set-up, and check that it did its job."""

import copy

import lightning as L
import torch
from methods import Method
from training import Steps, assert_identical, loader, small_cnn_like, trainer


def assert_works(method, steps=Steps, package=L, prepare=lambda model: model, fresh=dict, **options):
    """A constraint holds at each validation, in the checkpoint and at the end; a penalty lowers its term; the monitor
    logs and changes nothing. `fresh` makes the Trainer arguments that cannot be shared between runs."""

    def fit(method):
        seen = []

        class Observed(steps):
            def validation_step(self, batch, batch_idx):
                observe(self)
                return super().validation_step(batch, batch_idx)

        @torch.compiler.disable
        def observe(model):
            seen.append(copy.deepcopy(model.state_dict()))

        model, callbacks, arguments = method.module(Observed, package), method.callbacks(), fresh() | options
        fitted = trainer(*arguments.pop("callbacks", ()), *callbacks, package=package, **arguments)
        fitted.fit(prepare(model), loader(), loader(8))
        fitted.save_checkpoint("model.ckpt")
        return model, callbacks, fitted, [*seen, torch.load("model.ckpt", weights_only=True)["state_dict"]]

    model, callbacks, fitted, states = fit(method)
    if method.is_constraint:
        assert len(states) > 1
        ratios = [method.assert_feasible(state, callbacks[0]) for state in [*states, model.state_dict()]]
        assert max(ratios) > 0.98  # the bound was met by projecting, not by chance or by shrinking too far
    elif name := method.penalty:
        assert fitted.callback_metrics[f"penalty/{name}"] > 0
        assert _term(name, model) < _term(name, fit(Method())[0])
    else:
        assert fitted.callback_metrics["complexity/l2"] > 0
        assert_identical(model, fit(Method())[0])


def _term(name, model):
    """A penalty's term by its definition, in training mode like the penalty itself."""
    cnn, x = small_cnn_like(model.state_dict(), "net."), next(iter(loader()))[0].double()
    if name == "l2":
        return sum(weight.square().sum() for weight in cnn.parameters() if weight.ndim > 1)
    if name == "jacobian":
        return torch.autograd.functional.jacobian(cnn, x).square().sum()
    return cnn(x).abs().sum(0).max() if name == "darc1" else cnn(x).square().sum()
