"""Every callback and mixin that lipreg exports, each with a check that it did its job."""

from dataclasses import dataclass, field

import lightning as L
import pytest
from training import Steps, small_cnn_like, true_norms

import lipreg

# The arguments to try each export with. A new callback or mixin without an entry fails every test that uses METHODS.
VARIANTS = {
    "LipschitzProjection": [
        {"bound": 1, "p": "inf"},
        {"bound": 1, "p": 1, "method": "clip"},
        {"bound": 0.6, "p": 2},
        {"bound": 0.6, "p": 2, "method": "clip"},
        {"bound": 0.8, "p": 2, "relative": True},
        {"bound": 0.6, "p": 2, "method": "orthogonal", "strict": True},
    ],
    "SpectralNormalization": [{"scale": 0.8}, {"iterations": 1, "conv": "reshape"}],
    "ComplexityMonitor": [{}],
    "Penalty": [{"l2": 0.1}, {"jacobian": 1.0, "module": "net", "jacobian_every_n_steps": 2}],
    "L2Mixin": [{"l2_weight": 0.1}],
    "DARC1Mixin": [{"darc1_weight": 1.0}],
    "LCNNMixin": [{"lcnn_weight": 0.5}],
    "JacobianMixin": [{"jacobian_weight": 1.0}],
}


@dataclass
class Method:
    export: type | None = None
    arguments: dict = field(default_factory=dict)

    def __str__(self):
        return "-".join([self.export.__name__, *map(str, self.arguments.values())])

    @property
    def is_mixin(self):
        return self.export is not None and not issubclass(self.export, L.Callback)

    @property
    def penalty(self):
        """The name of the term that it adds to the loss, if any."""
        if self.is_mixin or self.export is lipreg.Penalty:
            return next(iter(self.arguments)).removesuffix("_weight")
        return None

    @property
    def is_constraint(self):
        return hasattr(self.export, "bounds")

    def callbacks(self):
        return [self.export(**self.arguments)] if self.export and not self.is_mixin else []

    def module(self, steps=Steps, package=L):
        bases = (self.export,) * self.is_mixin + (steps, package.LightningModule)
        return type("Model", bases, self.arguments.copy() if self.is_mixin else {})()

    def assert_feasible(self, state, callback):
        """By the explicit matrices, no layer is 1% above its bound. Returns the largest ratio of norm to bound."""
        cnn = small_cnn_like(state, "net.")
        bounds = {name.removeprefix("net."): bound for name, bound in callback.bounds.items()}
        assert set(bounds) >= set("036")
        if self.arguments.get("conv") == "reshape":  # one power iteration lags, and promises no bound
            flattened = [cnn[int(name)].weight.detach().flatten(1).svd().S[0].item() for name in bounds]
            assert all(0.999 < norm < 1.5 for norm in flattened)
            return max(flattened)
        worst = max(norm / bounds[name] for name, norm in true_norms(cnn, callback.p, bounds).items())
        assert worst <= (1.01 if callback.p == 2 else 1.00001)
        return worst


class Penalized(lipreg.L2Mixin, lipreg.DARC1Mixin, lipreg.LCNNMixin, lipreg.JacobianMixin, Steps, L.LightningModule):
    l2_weight = darc1_weight = lcnn_weight = jacobian_weight = 1e-3


def _discover():
    for name in lipreg.__all__:
        export = getattr(lipreg, name)
        if isinstance(export, type) and (issubclass(export, L.Callback) or name.endswith("Mixin")):
            yield from (Method(export, arguments) for arguments in VARIANTS[name])


METHODS = list(_discover())
each_method = pytest.mark.parametrize("method", METHODS, ids=str)
each_constraint = pytest.mark.parametrize("method", [method for method in METHODS if method.is_constraint], ids=str)
