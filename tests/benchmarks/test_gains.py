import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from benchmarks.gains import __main__ as gains
from benchmarks.gains import transformers
from benchmarks.gains.search import TUNING_SEED, Search
from benchmarks.report import __main__ as report
from benchmarks.report.claims import Gain
from benchmarks.report.gains import robustness
from lipreg.study import Results


def test_the_results_page_is_what_the_recorded_runs_give():
    page, results = (report.ROOT / "docs/results.md").read_text(), report.ROOT / "benchmarks/results"
    assert report.filled(page, results) == page
    assert len(report.MARKED.findall(page)) >= 4


def test_the_report_fills_a_marked_part_and_draws_its_figure():
    Path("images").mkdir()
    Path("results.md").write_text("before\n<!-- made from gains-plasticity.csv -->\nstale\n<!-- end -->\nafter")
    report.main(["--docs", "."])
    before, _, _, heading, *_, after = Path("results.md").read_text().splitlines()
    assert (before, heading[:10], after) == ("before", "| Method |", "after")
    assert Path("images/gains-plasticity.png").stat().st_size


def test_each_comparison_runs_and_records_its_runs(monkeypatch, capsys):
    monkeypatch.setattr(Results, "write", lambda self: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    monkeypatch.setattr(transformers, "text", lambda: (5, *torch.randint(5, (3, 4, transformers.CONTEXT + 1))))
    np.savez("made-up.npz", x=np.random.default_rng(0).integers(256, size=(20, 3, 3), dtype="u1"), y=np.arange(20) % 2)
    gains.main(["--quick", "--source", "made-up.npz", "--workers", "1", "--record", "recorded"])
    assert {file.stem for file in Path("recorded").iterdir()} == {f"gains-{name}" for name in gains.COLUMNS}
    assert capsys.readouterr().out.count("|---|") > 4


def test_a_search_chooses_on_a_seed_of_its_own_and_resumes():
    seeds = []

    def train(method, lr, decay):
        seeds.append(torch.initial_seed())
        return {"val_loss": math.nan if decay == 0 else abs(decay - lr), "test_loss": -decay}

    search = Search(train, {"A": [{"lr": lr, "decay": decay} for lr in (1, 2) for decay in range(4)]}, "val_loss", "lr")
    runs = search.run(Path("trials.csv"))
    assert runs[runs["selected"]][["lr", "decay"]].to_numpy().tolist() == [[1, 1]] * 3 + [[2, 2]] * 3
    assert seeds == [*[TUNING_SEED] * 4, 0, 1, 2] * 2
    pd.testing.assert_frame_equal(search.run(Path("trials.csv")), runs, check_dtype=False)
    assert len(seeds) == 14


def test_the_interval_is_scipys():
    ours, theirs = pd.Series([3.0, 4.5, 5.0]), pd.Series([1.0, 2.0, 2.2])
    assert Gain.of(ours - theirs)[1:] == pytest.approx(tuple(stats.ttest_rel(ours, theirs).confidence_interval()))
    assert [Gain.of(each).verdict for each in (ours - theirs, theirs - ours, ours - 4)] == [
        "gains",
        "loses",
        "no clear difference",
    ]


def test_the_choice_of_a_robust_strength_reads_no_test_score():
    runs = pd.read_csv(report.ROOT / "benchmarks/results/gains-robustness.csv", keep_default_na=False)
    reversed_scores = runs.assign(**{name: 1 - runs[name] for name in runs.filter(regex="^test_")})
    first, second = (
        [line.split("|")[2] for line in robustness(each).text.splitlines()[2:7]] for each in (runs, reversed_scores)
    )
    assert first == second
