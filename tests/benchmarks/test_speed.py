import re

import pytest

from benchmarks import clipping, lag
from benchmarks.speed.__main__ import main

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_speed_benchmark_prints_a_figure_for_each_target(capsys):
    loops = "(clip: 1K|l2 projection: small|other constraints: small) MLP, loop"
    main([f"{loops}|settling: small|calls.*SGD|fourth step: small", "--rounds", "2", "--seconds", "0"])
    rows = re.findall(r"^\| .* \| (.*) \| (-?[\d.]+)[x%]? \| .* \| .* \| .* \|$", capsys.readouterr().out, re.MULTILINE)
    assert len(rows) == 13
    assert float(dict(rows)["l-inf: calls added"]) <= 70  # 60 on average: the first step also builds what is kept


def test_the_lag_benchmark_prints_a_row(capsys):
    lag.main(["transformer clip 0.02", "--steps", "3"])
    assert re.search(r"\| transformer \| clip \| 0.02 \| [\d.]+% \| [\d.]+% \| 0.0\d% \|", capsys.readouterr().out)


def test_the_clipping_benchmark_prints_a_row(capsys):
    clipping.main(["16th", "--data", "digits", "--seeds", "1", "--steps", "2"])
    assert re.search(r"16th task \|( [\d.]+ \(.*?\) \|){3}", capsys.readouterr().out)
