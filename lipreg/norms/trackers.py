"""A layer's norm while its weight is trained: computed afresh, or estimated from the previous update's vectors.

The class methods take the trackers of several weights that share a device and a dtype, and return one norm for each.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor

from lipreg.internals.torch import foreach_max

from .kernels import sampled
from .lanczos import Estimate, converge, refine
from .operators import Operator, Size, VectorOperator
from .pace import Pace
from .precision import at_least_single

_AUDIT_STEPS = 12
_AUDIT_NOISE = 0.2
_MOST_FOLLOWED = 4  # of more input sizes than this, updates follow those that last had the largest norms
_SMALL = 2**16  # a matrix this small joins the batch with the most steps, which is cheaper than a batch of its own


class Tracker:
    """A norm that is cheap to compute exactly: l1, l-infinity, or any norm of a diagonal.

    Attributes:
        sizes: The input sizes on which a convolution's l2 norm is taken.
        needs_size: Whether the norm waits for a first such size.
    """

    sizes: tuple[Size, ...] = ()
    needs_size = False
    is_iterative = False

    def __init__(self, operator: Operator, p: float) -> None:
        self.operator, self.p = operator, p

    @classmethod
    def line_norms(cls, trackers: Sequence[Self], weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """The norms of each weight's rows, columns or channels."""
        operators = [tracker.operator for tracker in trackers]
        return operators[0].line_norms_of(operators, weights, trackers[0].p)

    @classmethod
    def follow(cls, trackers: Sequence[Self], weights: Sequence[Tensor], bounds: Tensor | None = None) -> Tensor:
        """The norms after an update. A norm that is far below its bound may be given less effort."""
        return torch.stack(foreach_max(list(cls.line_norms(trackers, weights))))

    @classmethod
    def converge(cls, trackers: Sequence[Self], weights: Sequence[Tensor]) -> Tensor:
        """The norms to well within 1%, whatever happened to the weights before."""
        return cls.follow(trackers, weights)

    def renewed(self, operator: Operator) -> "Tracker":
        """A tracker like this one, for the same layer in a copy of the model."""
        return Tracker(operator, self.p)

    def add_sizes(self, sizes: Iterable[Size]) -> bool:
        """Cover inputs of these sizes too. Return whether that changes the norm."""
        return False

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any], weight: Tensor) -> None: ...


class IterativeTracker(Tracker):
    """An l2 norm that is estimated.

    Args:
        steps: Lanczos steps for every update. By default the effort follows the weight's drift: see `Pace`.
    """

    is_iterative = True

    def __init__(self, operator: VectorOperator, steps: int | None = None) -> None:
        super().__init__(operator, 2)
        self._unsized = operator
        self._followed: tuple[Size, ...] = ()
        self.needs_size = operator.lacks_size
        self.estimate: Estimate | None = None
        self.pace, self._fixed_steps = Pace(), steps

    @property
    def steps(self) -> int:
        """Lanczos steps in the next update."""
        return self._fixed_steps or self.pace.steps

    @classmethod
    def follow(
        cls,
        trackers: Sequence[Self],
        weights: Sequence[Tensor],
        bounds: Tensor | None = None,
        previous: Tensor | None = None,
    ) -> Tensor:
        """The norms after an update: quick estimates, or audited ones where an audit is due.

        Args:
            previous: The norms before the update. An estimate that takes no Lanczos step is not let fall below them.
        """
        for tracker, weight in zip(trackers, weights, strict=True):
            if tracker.estimate is None and tracker._fixed_steps:  # a new input size, and fixed steps have no audits
                cls.converge([tracker], [weight])
        estimates = cls.estimates(trackers, weights)
        if weights[0].is_cuda and torch.cuda.is_current_stream_capturing():  # a replay cannot adapt its effort
            return refine(estimates, weights, trackers[0]._fixed_steps or _AUDIT_STEPS)
        due = [i for i, tracker in enumerate(trackers) if not tracker._fixed_steps and tracker.pace.count_update()]
        if not due:
            return cls.quick(trackers, weights, previous)

        # An audit compares a deep search with ever cheaper estimates: the quick one, two steps, and none.
        unmoved = torch.stack([estimates[i].value(weights[i]) for i in due])
        two_steps = unmoved.clone()
        if busy := [place for place, i in enumerate(due) if trackers[i].steps > 2]:
            two_steps[busy] = refine([estimates[due[k]] for k in busy], [weights[due[k]] for k in busy], 2)
        unmoved = unmoved if previous is None else unmoved.maximum(previous[due])
        norms = cls.quick(trackers, weights, previous)
        audited = cls.audit([trackers[i] for i in due], [weights[i] for i in due])
        limits = torch.zeros_like(audited) if bounds is None else bounds[due]
        table = torch.stack([audited, limits, norms[due], two_steps, unmoved], 1)
        rows = torch.cat([table, torch.stack([sampled(weights[i]) for i in due])], 1).tolist()
        for index, (true, limit, *rest) in zip(due, rows, strict=True):
            miss, after_two, after_none = (_error(estimate, true, limit) for estimate in rest[:3])
            # With a wide spectral gap, two steps remove nearly all of the error, so a large drift needs little effort.
            drift = min(after_none, 0.005 + 10 * after_two) if trackers[index].steps else None
            trackers[index].pace.adjust(miss, drift, rest[3:] if 2 * true > limit else [])
        norms[due] = audited
        return norms

    @classmethod
    def quick(cls, trackers: Sequence[Self], weights: Sequence[Tensor], previous: Tensor | None = None) -> Tensor:
        """The norms at each tracker's present effort."""
        estimates, by_steps = cls.estimates(trackers, weights), defaultdict(list)
        most = max(tracker.steps for tracker in trackers)
        for index, (tracker, weight) in enumerate(zip(trackers, weights, strict=True)):
            joins_the_longest = tracker.steps and weight.numel() <= _SMALL and not tracker.operator.spatial_axes
            by_steps[most if joins_the_longest else tracker.steps].append(index)
        norms: dict[int, Tensor] = {}
        for steps, indices in by_steps.items():
            if steps:
                values = refine([estimates[i] for i in indices], [weights[i] for i in indices], steps)
            else:  # With stale vectors, `u^T A v` also falls when the singular vectors rotate: trust only a rise.
                values = torch.stack([estimates[i].value(weights[i]) for i in indices]).abs_()
                if previous is not None:
                    values.clamp_min_(previous if len(by_steps) == 1 else torch.stack([previous[i] for i in indices]))
            if len(by_steps) == 1:
                return values
            norms.update(zip(indices, values.unbind(), strict=True))
        return torch.stack([norms[index] for index in range(len(trackers))])

    @classmethod
    def audit(cls, trackers: Sequence[Self], weights: Sequence[Tensor]) -> Tensor:
        """The norms from a search that is deep enough to find what `quick` has missed."""
        return refine(cls.estimates(trackers, weights), weights, _AUDIT_STEPS, _AUDIT_NOISE)

    @classmethod
    def converge(cls, trackers: Sequence[Self], weights: Sequence[Tensor]) -> Tensor:
        """Convolutions that wait for their sizes get the upper bound that holds for every size."""
        if trackers[0].needs_size:
            norms = [tracker.operator.norm(weight, 2).item() for tracker, weight in zip(trackers, weights, strict=True)]
            return weights[0].new_tensor(norms, dtype=at_least_single(weights[0].dtype))
        for tracker, weight in zip(trackers, weights, strict=True):
            if len(tracker.sizes) > _MOST_FOLLOWED:
                each = [Estimate.start(tracker._unsized.at(size).capped(), weight) for size in tracker.sizes]
                largest = converge(each, [weight] * len(each)).topk(_MOST_FOLLOWED).indices.sort().values.tolist()
                tracker._follow_sizes([tracker.sizes[index] for index in largest])
        return converge(cls.estimates(trackers, weights), weights)

    @classmethod
    def estimates(cls, trackers: Sequence[Self], weights: Sequence[Tensor]) -> list[Estimate]:
        """Each tracker's estimate. One that has to be started is audited at the next update."""
        estimates = []
        for tracker, weight in zip(trackers, weights, strict=True):
            if tracker.estimate is None:
                tracker.estimate = Estimate.start(tracker.operator, weight)  # type: ignore[arg-type]
                tracker.pace = Pace()
            estimates.append(tracker.estimate)
        return estimates

    def renewed(self, operator: Operator) -> Self:
        tracker = copy.copy(self)
        tracker.estimate, tracker.pace = None, copy.copy(self.pace)
        return tracker

    def add_sizes(self, sizes: Iterable[Size]) -> bool:
        """See `Tracker.add_sizes`. If no size is known after this call, the norm is taken on large inputs."""
        if not self._unsized.spatial_axes:
            return False
        former = self.operator, self.sizes
        self.sizes, self.needs_size = self._unsized.deciding_sizes([*self.sizes, *sizes]), False
        if len(self.sizes) <= _MOST_FOLLOWED or not self._followed:
            self._follow_sizes(self.sizes[:_MOST_FOLLOWED])
        return former != (self.operator, self.sizes)

    def _follow_sizes(self, sizes: Sequence[Size]) -> None:
        self._followed, operator = tuple(sizes), self._unsized.on_sizes(sizes).capped()
        if operator != self.operator:
            self.operator, self.estimate = operator, None

    def state_dict(self) -> dict[str, Any]:
        state = {
            "sizes": None if self.needs_size else self.sizes,
            "followed": self._followed,
            "pace": asdict(self.pace),
        }
        return state | ({"u": self.estimate.u, "v": self.estimate.v} if self.estimate else {})

    def load_state_dict(self, state: Mapping[str, Any], weight: Tensor) -> None:
        kept = self.estimate
        self.operator, self.sizes, self.needs_size = self._unsized, (), self._unsized.lacks_size
        if state["sizes"] is not None:
            self.add_sizes(map(tuple, state["sizes"]))
            self._follow_sizes(state.get("followed") or self.sizes)
        self.estimate = None
        if "v" in state:
            (self.estimate,) = [kept] if kept and kept.operator == self.operator else self.estimates([self], [weight])
            self.estimate.u.copy_(state["u"])
            self.estimate.v.copy_(state["v"])
            self.estimate.mark_moved()
        if self.estimate:
            self.pace = Pace(**state["pace"])


def _error(estimate: float, true: float, bound: float) -> float:
    """An estimate's relative error, or 0 where the norm could rise by four such errors and stay within the bound."""
    if true + 4 * abs(true - estimate) <= bound or true == estimate:
        return 0.0
    return abs(true - estimate) / max(true, estimate)
