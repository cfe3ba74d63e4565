"""What the monitor measures, on which sample and under which tags, whichever Trainer drives it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import nn

from lipreg.callbacks.first_step import FirstStep
from lipreg.callbacks.network import module_name, submodule
from lipreg.callbacks.sample import Source, drawn_sample, fixed_randomness, one_batch_sample
from lipreg.checks import whole_number
from lipreg.feeding import Example, read_batch
from lipreg.functional.summary import Complexity, measure_network
from lipreg.functional.weights import omissions, select_layers
from lipreg.layers import Selectors
from lipreg.norms import order_name

ByLayer = dict[str, dict[str, float]]  # for each norm, values by the layer's name


@dataclass(frozen=True)
class MonitorSettings:
    """The arguments of `ComplexityMonitor`, checked."""

    module: str | None
    layers: Selectors | None
    unpack: Callable[[Any], Any] | None
    input_name: str | None
    samples: int | None
    every_n_epochs: int

    def __post_init__(self) -> None:
        module_name(self.module)
        if not (self.unpack is None or callable(self.unpack)):
            raise TypeError(f"unpack is a function of a batch, got {self.unpack!r}.")
        if not isinstance(self.input_name, str | None):
            raise TypeError(f"input_name is the name of an argument of `forward`, got {self.input_name!r}.")
        if self.samples is not None:
            whole_number("samples", self.samples, least=0)
        whole_number("every_n_epochs", self.every_n_epochs)

    def prefix(self, alone: bool) -> str:
        """What the totals' tags begin with. With several monitors, as in a GAN, it has the module's name."""
        return "complexity/" if alone or not self.module else f"complexity/{self.module}/"


class Measurer:
    """Measures one model throughout one stage.

    Args:
        stage_prefix: What each tag begins with, such as ``"test/"``. It is empty in training.
        alone: Whether this is the only monitor.

    Attributes:
        prefix: What the totals' tags begin with.
        totals: The last measures of the whole network, by tag.
        norms: The layers' last norms. Both are empty until the first measurement.
        stale: Whether a step has begun since then.
    """

    def __init__(self, settings: MonitorSettings, model: nn.Module, stage_prefix: str, alone: bool) -> None:
        self._settings, self._model, self._stage_prefix = settings, model, stage_prefix
        self._network = _network_of(model, settings.module)
        if others := omissions(self._network, select_layers(model, self._network, settings.layers)):
            say = rank_zero_info if settings.layers else rank_zero_warn
            say(f"ComplexityMonitor leaves out of the norms of {type(self._network).__name__}: {others}.")
        self.prefix = stage_prefix + settings.prefix(alone)
        self.totals: dict[str, float] = {}
        self.norms: ByLayer = {}
        self.stale = True
        self._first_step: FirstStep | None = None
        self._sample: list[Example] | None = [] if settings.samples == 0 else None  # None until drawn

    def begin_step(self, batch: Any) -> None:
        """Mark the measurement as stale. The first step is watched, to learn how the model is fed."""
        self.stale = True
        if self._sample is None and self._first_step is None:
            self._first_step = FirstStep(self._network, batch, self._settings.input_name)

    def end_step(self) -> None:
        """Stop watching."""
        if self._first_step:
            self._first_step.end()

    def release(self) -> None:
        """Leave nothing on the model."""
        if self._first_step:
            self._first_step.release()

    def is_due(self, epoch: int) -> bool:
        """Whether to measure in this epoch, counted from 1."""
        return self.stale and (not self.totals or epoch % self._settings.every_n_epochs == 0)

    def measure(self, source: Source) -> None:
        """Measure the model as it is now."""
        self.end_step()
        sample = self._sample
        totals, self.norms = self._find_sample(source) if sample is None else self._measure_on(source, sample)
        self.totals = {self.prefix + name: value for name, value in totals.items()}
        self.stale = False

    def norm_tags(self) -> dict[str, float]:
        """The layers' norms, by tag."""
        return _by_tag(f"{self._stage_prefix}operator_norm", self.norms)

    def bounds(self, constraints: Iterable[Any]) -> ByLayer:
        """The bounds that these constraint callbacks put on the measured layers."""
        bounds: ByLayer = {norm: {} for norm in self.norms}
        for constraint in constraints:
            norm = order_name(constraint.p)
            bounds[norm] |= {name: bound for name, bound in constraint.bounds.items() if name in self.norms[norm]}
        return bounds

    def bound_tags(self, constraints: Iterable[Any]) -> dict[str, float]:
        """The `bounds` by tag. Outside training no constraint acts, so there are none."""
        return {} if self._stage_prefix else _by_tag("bound", self.bounds(constraints))

    def _measure_on(self, source: Source, sample: list[Example]) -> Complexity:
        layers = self._settings.layers
        with fixed_randomness(source.device), source.precision():
            selected = select_layers(self._model, self._network, layers)
            return measure_network(self._network, selected, sample, whole=layers is None)

    def _find_sample(self, source: Source) -> Complexity:
        """Measure on the first sample that the model accepts, and keep it.

        A resumed run may be measured before its first step. That sample is not kept, as the step may show a better one.
        """
        is_final, reason = bool(self._first_step or self._stage_prefix), ""
        for take in self._ways_to_a_sample(source):
            try:
                with fixed_randomness(source.device):
                    sample = take()
                result = self._measure_on(source, sample)
            except Exception as error:
                if self._settings.unpack:
                    raise
                reason = f"{type(error).__name__}: {error}"
                continue
            if sample:
                self._sample = sample if is_final else None
                if "jacobian" not in result.totals:
                    rank_zero_warn(
                        "ComplexityMonitor leaves out the Jacobian term: no gradient reaches the model's input. "
                        "It holds integers that go to no `nn.Embedding`, or the model detaches it, as `no_grad` does."
                    )
                return result
        if is_final:
            self._sample = []
            rank_zero_warn(
                "ComplexityMonitor logs only the weight measures, because it could not feed the model "
                f"({reason or 'the data has no index'}). For the rest, name the network with `module=` and give "
                "`unpack=` a function from a batch to `(input, labels)`. `samples=0` turns this warning off."
            )
        return self._measure_on(source, [])

    def _ways_to_a_sample(self, source: Source) -> Iterator[Callable[[], list[Example]]]:
        """Functions that each make a sample, the most reliable first. The last one repeats the first step's call."""
        step = None if self._settings.unpack else self._first_step
        if step and step.passes_the_batch:
            yield partial(self._sample_by, step.read_alike, source)
        yield partial(self._sample_by, self._read, source)
        if step and step.calls_the_model:
            yield lambda: one_batch_sample(self._network, source, step.seen_call(), self._settings.samples)

    def _sample_by(self, read: Callable[[Any], Example], source: Source) -> list[Example]:
        """A sample whose batches ``read`` turns into calls. For data with no index, it is the first step's batch."""
        size, step = self._settings.samples, self._first_step
        if step and not self._settings.unpack and step.rescales_the_input(read):
            raise TypeError("the first step rescales its input, and `forward` does not")
        if source.is_indexed:
            return drawn_sample(self._network, source, read, size)
        if step and step.batch is not None:
            return one_batch_sample(self._network, source, read(step.batch), size)
        return []

    def _read(self, batch: Any) -> Example:
        unpack, input_name = self._settings.unpack, self._settings.input_name
        if unpack:
            return read_batch(self._network, unpack(batch), input_name)
        call, targets = read_batch(self._network, batch, input_name)
        if len(call.args) > 1:  # a guess could pass the labels as, say, the time in `forward(x, t)`
            raise TypeError("it takes several inputs, and the first step did not give it those of the batch")
        if self._first_step and self._first_step.passes_more_than((call, targets)):
            raise TypeError("the first step gave it inputs that the batch does not have")
        return call, targets


def _by_tag(kind: str, values: ByLayer) -> dict[str, float]:
    return {f"{kind}_{norm}/{name}": value for norm in values for name, value in values[norm].items()}


def _network_of(model: nn.Module, name: str | None) -> nn.Module:
    """The named submodule. By default the model, or its only child with parameters if it has no ``forward``."""
    if name is None and type(model).forward.__qualname__ == LightningModule.forward.__qualname__:
        children = [child for child in model.children() if list(child.parameters())]
        if len(children) == 1:
            return children[0]
    return submodule(model, name)
