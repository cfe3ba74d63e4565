from collections import UserDict, namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lipreg.feeding import Call, NoJacobianError, differentiable, output_of, read_batch

X, C, T, Y = torch.ones(4, 3), torch.ones(4, 2), torch.ones(4, 1), torch.arange(4)
IDS, MASK = torch.arange(5).repeat(4, 1), torch.ones(4, 5, dtype=torch.long)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def same(a, b):
    return len(a) == len(b) and all(left is right for left, right in zip(a, b, strict=True))


@pytest.mark.parametrize(
    ("model", "batch", "received", "varied", "targets"),
    [
        (lambda a: [a], X, [X], X, None),
        (lambda a: [a], [X, Y, C], [X], X, Y),
        (lambda a, flag=False: [a], (X, Y, C), [X], X, Y),
        (lambda a, mask=None: [a, mask], (X, Y), [X, None], X, Y),
        (lambda idx, targets=None: [idx, targets], (IDS, MASK), [IDS, None], IDS, MASK),
        (lambda image, label: [image, label], (X, Y), [X, Y], X, None),
        (lambda state, action: [state, action], (X, C, Y), [X, C], X, Y),
        (lambda t, y: [t, y], (T, X), [T, X], X, None),
        (lambda c, x: [c, x], (X, C), [X, C], C, None),
        (lambda ids, mask=None: [ids, mask], ((IDS, MASK), Y), [IDS, MASK], IDS, Y),
        (lambda a: [a], {"image": X, "label": Y, "file": "a.png"}, [X], X, Y),
        (lambda x, y: [x, y], {"y": Y, "x": X}, [X, Y], X, None),
        (lambda batch: [batch["image"]], {"image": X, "label": Y}, [X], X, Y),
        (lambda input_ids, labels=None: [input_ids, labels], {"labels": Y, "input_ids": IDS}, [IDS, None], IDS, Y),
        (lambda **kw: list(kw.values()), UserDict(attention_mask=MASK, input_ids=IDS), [MASK, IDS], IDS, None),
        (lambda text: list(text.values()), (UserDict(mask=MASK, input_ids=IDS), Y), [MASK, IDS], IDS, Y),
    ],
)
def test_a_batch_becomes_the_call_that_its_user_would_write(model, batch, received, varied, targets):
    call, found = read_batch(model, batch)
    assert same([*call.run(model), call.input, found], [*received, varied, targets])
    other = torch.zeros(1)
    assert same(call.with_input(other).run(model), [other if each is varied else each for each in received])


@pytest.mark.parametrize(
    ("model", "batch", "message"),
    [
        (lambda ids, mask=None: 0, (IDS, MASK, Y), "could be the targets, or an argument such as `mask`"),
        (lambda ids, mask=None: 0, (IDS, MASK), "could be the targets"),
        (
            lambda x, mask=None: 0,
            {"x": X, "attention_mask": MASK},
            "has x, attention_mask, but the model takes x, mask",
        ),
        (lambda a, b: 0, {"left": X, "right": C}, "the model takes a, b"),
        (lambda a, b: 0, X, "too few items"),
        (lambda step, state: 0, (T, X), "Any of step, state"),
        (lambda **kw: 0, {"input_ids": IDS, "pixel_values": X}, "Any of input_ids, pixel_values"),
        (lambda text: 0, ("a sentence", Y), "must be a tensor.*str"),
    ],
)
def test_an_ambiguous_batch_is_refused(model, batch, message):
    with pytest.raises(TypeError, match=message):
        read_batch(model, batch)


def test_the_input_can_be_named():
    assert read_batch(lambda step, state: 0, (T, X), "state")[0].input is X
    with pytest.raises(ValueError, match="input_name must be 'step' or 'state'"):
        read_batch(lambda step, state: 0, (T, X), "x")


@pytest.mark.parametrize("wrap", [Wrapper, torch.compile])
def test_a_wrapper_takes_what_its_module_takes(wrap):
    call, targets = read_batch(wrap(nn.Bilinear(3, 2, 1)), (X, C, Y))
    assert same([*call.args, targets], [X, C, Y])


def test_the_given_input_fills_the_first_open_parameter():
    def f(t, x, c=None):
        return [t, x, c]

    for call in (Call.around(f, X, (C,), {"t": T}), Call.around(f, X, kwargs={"c": C, "t": T})):
        assert same([*call.run(f), call.input], [T, X, C, X])
    assert Call.around(f, T, (X,)).input is T
    assert Call.around(f, {"x": X}, kwargs={"t": T}).input is X


def test_a_mapping_keeps_its_class_and_is_not_changed():
    call, _ = read_batch(lambda batch: 0, batch := UserDict(image=X, extra=C))
    (changed,) = call.with_input(2 * X).map(torch.neg).args
    assert (type(changed), changed["image"].mean(), changed["extra"].mean()) == (UserDict, -2, -1)
    assert same(batch.values(), [X, C])


def test_rows_are_taken_from_what_has_a_batch_axis():
    call = Call((X, torch.tensor(0.5)), {"c": C, "shared": torch.ones(7, 7)}).rows(slice(2))
    assert [tuple(each.shape) for each in (*call.args, *call.kwargs.values())] == [(2, 3), (), (2, 2), (7, 7)]


@pytest.mark.parametrize(
    "result",
    [
        X,
        SimpleNamespace(logits=X),
        {"features": C, "logits": X},
        {"loss": X.sum(), "scores": X},
        (X.sum(), X, None),
        (X, (C, C)),
        namedtuple("Outputs", "aux logits")(C, X),
    ],
)
def test_the_output_is_found(result):
    assert output_of(result) is X


@pytest.mark.parametrize("result", [(C, X), {"mean": C, "scale": C}, None])
def test_an_ambiguous_output_is_refused(result):
    with pytest.raises(TypeError, match="name it `logits`"):
        output_of(result)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.words = nn.Embedding(5, 2), nn.Embedding(5, 2)

    def forward(self, ids):
        positions = self.positions(torch.arange(5).repeat(4, 1))  # equal to IDS, so values cannot tell them apart
        return self.words(ids.t()).transpose(0, 1).mul_(3) + 5 * positions


@pytest.mark.parametrize("frozen", [False, True])
def test_tokens_are_differentiated_at_their_embedding_and_positions_are_not(frozen):
    model = Tokens().requires_grad_(not frozen)
    with differentiable(model, Call((IDS,), {})) as (call, points):
        outputs = call.run(model)
    (gradient,) = torch.autograd.grad(outputs.sum(), points)
    assert gradient.unique().tolist() == [3]
    assert torch.equal(outputs, model(IDS))
    assert len(points) == 1  # the hooks are gone


def test_integers_that_meet_no_embedding_have_no_jacobian():
    with pytest.raises(NoJacobianError, match="int64"), differentiable(torch.sin, Call((IDS,), {})) as (call, _):
        call.run(torch.sin)
