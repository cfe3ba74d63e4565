import json
from dataclasses import asdict

import numpy as np
import pytest

from lipreg.study import (
    batch_norm,
    dropout,
    early_stopping,
    penalty,
    projection,
    spectral_normalization,
    unregularized,
)
from lipreg.study.plan import trials, waves


def test_a_sum_holds_every_pair_of_strengths():
    method = dropout(0.2, 0.5) + projection(1, bounds=[4, {"Conv*": 8.0}])
    assert [(c.label, c.model_args["dropout"], c.constraint["bound"]) for c in method.candidates] == [
        ("0.2 + 4", 0.2, 4),
        ("0.2 + Conv* 8", 0.2, {"Conv*": 8}),
        ("0.5 + 4", 0.5, 4),
        ("0.5 + Conv* 8", 0.5, {"Conv*": 8}),
    ]


def test_a_sum_lies_on_the_axis_of_the_part_that_varies():
    assert [c.strength for c in (dropout(0.5) + penalty("l2", 1, 2)).candidates] == [1, 2]
    assert [c.strength for c in (penalty("l2", 1, 2) + batch_norm()).candidates] == [1, 2]


def test_numpy_grids_can_be_stored():
    method = projection("inf", bounds=np.arange(1, 3)) + penalty("l2", *np.float32([0.5]))
    assert json.loads(json.dumps(asdict(method)))["candidates"][1]["constraint"]["bound"] == 2


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: penalty("l3", 1.0), "choose from l2, darc1"),
        (lambda: dropout(), "one or more strengths"),
        (lambda: dropout(0.5, 0.5), "all different"),
        (lambda: projection(3), "1, 2 or 'inf'"),
        (lambda: projection(1, fractions=[-0.5]), "positive"),
        (lambda: projection(1, relative=True), "needs bounds"),
        (lambda: projection(1, network=True), "needs bounds"),
        (lambda: projection(1, bounds=4), r"write bounds=\[4\]"),
        (lambda: projection(1, bounds={"Linear": 4}), "bounds is a list"),
        (lambda: spectral_normalization(conv="flat"), "reshape"),
        (lambda: projection(1) + spectral_normalization(), "cannot be combined"),
        (lambda: dropout(0.1) + dropout(0.2), "cannot be combined"),
    ],
)
def test_a_wrong_method_is_refused_where_it_is_declared(declare, message):
    with pytest.raises((ValueError, TypeError), match=message):
        declare()


def test_shared_runs_are_planned_once_and_references_first():
    methods = [unregularized(), early_stopping(), batch_norm() + projection(2, fractions=[0.5, 0.75])]
    first, second = waves(list(trials(methods, [0.0, 1.0], 3)))
    assert (len(first), len(second)) == (2 * 6, 2 * 6)
    assert all(run.reference in first and run.reference.model_args == {"batch_norm": True} for run in second)
