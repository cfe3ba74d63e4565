from functools import partial

import pytest
from sklearn.datasets import make_classification

from lipreg.study import Study, dropout, projection


@pytest.fixture(scope="session")
def tiny():
    """Makes a study of six runs, each a few hundredths of a second long."""
    return partial(
        Study,
        source=make_classification(200, 6, n_informative=4, flip_y=0.2, random_state=0),
        data_args={"batch_size": 32},
        model_args={"hidden": (16,), "lr": 0.03},
        methods=[dropout(0.3), projection("inf", fractions=[0.5])],
        noise=[1.0],
        seeds=2,
        epochs=4,
        scores=(),
    )


@pytest.fixture
def no_page(monkeypatch):
    """Drawing takes longer than a tiny study's training."""
    monkeypatch.setattr("lipreg.study.report.write_page", lambda results: None)
    monkeypatch.setattr("lipreg.study.report.write_dashboard", lambda results: None)
