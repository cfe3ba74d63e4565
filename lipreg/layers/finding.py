"""Finding a model's layers, and choosing among them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import TypeVar

from torch import nn

from .layer import Layer
from .lora import AdaptedLayer, is_lora
from .registry import is_hugging_face_dense, weights_of
from .selectors import Selectors, as_selectors, match_layers

T = TypeVar("T")

_WRAPPERS = {"_orig_mod", "_forward_module", "_checkpoint_wrapped_module"}  # added by torch.compile and the like


def find_layers(model: nn.Module, layers: Selectors | None = None) -> list[Layer]:
    """The layers that ``layers`` selects; by default all but the optional ones."""
    return list(choose_layers(all_layers(model), layers, None))


def all_layers(model: nn.Module) -> list[Layer]:
    """Every weight of the model that the registry knows, the optional ones too.

    A tied weight is listed once, unless its users apply it differently, as a convolution and its transpose do.
    """
    found: dict[object, Layer] = {}
    inherited: dict[nn.Module, set[str]] = {}  # attention's labels also select its output projection
    inside_lora: set[nn.Module] = set()
    for name, module in named_modules(model):
        if module in inside_lora:
            continue
        base, make = module, Layer
        if is_lora(module):
            inside_lora.update(each for each in module.modules() if each is not module)
            base, make = module.get_base_layer(), AdaptedLayer  # type: ignore[operator]
        classes = [cls.__name__ for cls in type(base).__mro__ if not cls.__name__.startswith("_")]
        labels = {name, *classes, *inherited.get(module, ()), *["Linear"] * is_hugging_face_dense(base)}
        if isinstance(module, nn.MultiheadAttention):
            inherited[module.out_proj] = labels
        for operator, attribute, suffix, third, optional in weights_of(base):
            if base is not module and suffix:  # an adapter on one of several matrices is not supported
                continue
            kind = classes[0] if base is module else f"{classes[0]} with LoRA"
            layer = make(
                ".".join(filter(None, (name, suffix))), module, attribute, operator, third, optional, kind=kind
            )
            identity = (id(module), attribute) if layer.parameter is None else id(layer.parameter)
            first = found.setdefault((identity, operator, third), layer)
            first.labels |= {layer.name, *labels}
            first.users.append(module)
    return list(found.values())


def choose_layers(
    candidates: Sequence[Layer],
    layers: Selectors | None,
    values: T | Mapping[str, T],
    is_optional: Callable[[Layer], bool] = attrgetter("optional"),
) -> dict[Layer, T]:
    """The selected layers, each with its value.

    Args:
        layers: Narrows the candidates, if it is given.
        values: One value for all layers, or a mapping from selector to value, in which the first match wins and which
            leaves out the layers that it does not match.
        is_optional: Whether a layer counts only when *named*, that is, by a selector that matches only optional layers.
    """
    named: set[Layer] = set()

    def first_matches(among: Sequence[Layer], selectors: Sequence[str]) -> dict[Layer, str]:
        first: dict[Layer, str] = {}
        for selector, matches in match_layers(among, selectors).items():
            if all(map(is_optional, matches)):
                named.update(matches)
            for layer in matches:
                first.setdefault(layer, selector)
        return {layer: first[layer] for layer in among if layer in first}

    if layers is not None:
        candidates = list(first_matches(candidates, as_selectors(layers)))
    if isinstance(values, Mapping):
        chosen = {layer: values[selector] for layer, selector in first_matches(candidates, list(values)).items()}
    else:
        chosen = dict.fromkeys(candidates, values)
    return {layer: value for layer, value in chosen.items() if layer in named or not is_optional(layer)}


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its names, which are the same whether or not the model is wrapped."""
    model = getattr(model, "_original_module", model)  # Fabric's wrapper
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    for name, module in model.named_modules(remove_duplicate=False):
        yield ".".join(part for part in name.split(".") if part not in _WRAPPERS), module
