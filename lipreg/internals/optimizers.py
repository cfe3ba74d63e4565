"""Running code around an optimizer's update, wherever forward and backward happen.

It relies on how torch wraps ``step`` to run its hooks.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

Action = Callable[[Optimizer], None]


def around_updates(
    optimizer: Optimizer, before: Action, after: Action, before_forward: Action
) -> list[RemovableHandle]:
    """Call ``before`` once the gradients are ready, and ``after`` once the step is over.

    Lightning runs forward and backward in a closure inside ``step``, and LBFGS runs that closure several times, with
    updates in between. So a closure is wrapped in ``before_forward`` and ``before``. Where one optimizer wraps another,
    ``before`` waits for the inner one's step: SAM moves the weights and takes a second gradient before that.
    """
    family = _stepping_optimizers(optimizer)
    if not family:
        raise TypeError(
            f"{type(optimizer).__name__} does not run torch's step hooks: it must subclass torch's Optimizer."
        )

    innermost = [member for member in family if _stepping_optimizers(member) == [member]]

    def pre_hook(stepping: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if stepping not in innermost or _is_inner_step([stepping]):
            return None
        positional = len(args) > 1  # the first argument is the optimizer itself
        closure = args[1] if positional else kwargs.get("closure")
        if not callable(closure):
            return before(optimizer)

        def wrapped(*closure_args: Any, **closure_kwargs: Any) -> Any:
            before_forward(optimizer)
            loss = closure(*closure_args, **closure_kwargs)
            before(optimizer)
            return loss

        return ((args[0], wrapped, *args[2:]), kwargs) if positional else (args, kwargs | {"closure": wrapped})

    def post_hook(stepping: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not _is_inner_step(family):
            after(optimizer)

    return [
        handle
        for member in family
        for handle in (member.register_step_pre_hook(pre_hook), member.register_step_post_hook(post_hook))
    ]


def _stepping_optimizers(optimizer: object) -> list[Optimizer]:
    """The optimizer and those that it wraps, if they run hooks. SAM, for one, steps only the optimizer inside it."""
    wrapped = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    family = [member for inner in wrapped for member in _stepping_optimizers(inner)]
    if isinstance(optimizer, Optimizer) and getattr(type(optimizer).step, "hooked", False):
        family.append(optimizer)
    return family


def _is_inner_step(family: list[Optimizer]) -> bool:
    """Whether the calling hook belongs to a step nested in another step of the family, as ``super().step()`` is.

    It reads the call stack, because an exception would leave a depth counter wrong, and every later step skipped.
    """
    frame: Any = inspect.currentframe()
    step = frame = frame.f_back.f_back
    while frame := frame.f_back:
        if frame.f_code is step.f_code and frame.f_locals.get("self") in family:
            return True
    return False
