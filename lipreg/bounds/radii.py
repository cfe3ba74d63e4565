"""A radius for each sample of a data set, which a certificate gives from below and an attack from above."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from lipreg.checks import number

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False, eq=False)
class Radii:
    """How far each sample is from a wrong prediction.

    Attributes:
        p: The norm in which the radii are measured.
        radii: In the loader's order and the units of the model's input; 0 where the prediction is wrong.
    """

    p: float
    radii: Tensor
    quantity: ClassVar[str]

    def accuracy(self, eps: float) -> float:
        """The share of samples whose radius is above `eps`."""
        return (self.radii > number("eps", eps, zero=True, below=None)).double().mean().item()

    def plot(self, ax: "Axes | None" = None, label: str | None = None, *, band: "Radii | None" = None) -> "Axes":
        """Draw accuracy against radius. Pass the returned axes to another result to compare the two.

        Args:
            band: The attack that goes with this certificate, or the reverse. The true robust accuracy lies in the
                shaded band between the two.
        """
        from matplotlib import pyplot, ticker

        if band and (band.p != self.p or len(band.radii) != len(self.radii)):
            raise ValueError(f"A band needs the same norm and samples on both sides, got {self} and {band}.")
        ax = ax or pyplot.subplots(layout="constrained")[1]
        radii = torch.cat([self.radii.new_zeros(1), self.radii, (band or self).radii])
        corners = radii[radii.isfinite()].unique()
        (line,) = ax.step(corners, self._accuracies(corners), where="post", label=label)
        if band:
            colour, other = line.get_color(), band._accuracies(corners)
            ax.step(corners, other, where="post", color=colour, linestyle="--")
            ax.fill_between(corners, self._accuracies(corners), other, step="post", color=colour, alpha=0.2, lw=0)
        mixed = band or ax.get_ylabel() not in ("", self.quantity)
        norm = r"\infty" if self.p == math.inf else f"{self.p:g}"
        ax.set(xlabel=rf"$\ell_{norm}$ radius", ylabel="robust accuracy" if mixed else self.quantity, ylim=(0, 1))
        ax.margins(x=0)
        ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        if label:
            ax.legend()
        return ax

    def _accuracies(self, eps: Tensor) -> Tensor:
        return 1 - torch.searchsorted(self.radii.sort().values, eps, right=True).double() / len(self.radii)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(p={self.p:g}, samples={len(self.radii)}, accuracy={self.accuracy(0):.1%}, "
            f"median radius={self.radii.median():.4g})"
        )
