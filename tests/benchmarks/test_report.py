from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks.report import __main__ as report
from benchmarks.report import sharma
from benchmarks.report.claims import Gain
from benchmarks.report.gains import robustness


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


@pytest.fixture
def noisy_runs():
    return pd.read_csv(report.ROOT / "benchmarks/results/sharma_deep-WRN-16-1.csv", keep_default_na=False)


def test_the_measures_of_sharmas_findings_are_those_of_a_loop_over_the_runs(noisy_runs):
    measures = sharma.measures(noisy_runs.assign(file="deep"))

    def case(noise):
        return noisy_runs[noisy_runs.noise == noise].set_index("method").drop("Early stopping")

    def measured(words, noise):
        (values,) = (values for (_, description), values in measures.items() if description.startswith(words))
        return pytest.approx(values.loc["deep", 0, noise])

    for noise in (2, 4, 6, 8):
        runs = case(noise)
        gap, rival = runs.train_accuracy - runs.test_accuracy, runs.val_accuracy.drop("Spectral norm").idxmax()
        lead = runs.test_accuracy["Spectral norm"] - runs.test_accuracy[rival]
        assert measured("Correlation of LCNN", noise) == stats.spearmanr(runs.lcnn, gap).statistic
        assert measured("Spectral norm over", noise) == 100 * lead
        assert measured("The L2 penalty", noise) == np.log2(runs.l2["None"] / runs.l2["L2"])
    assert measured("DARC1 falls", 8) == np.log2(case(2).darc1 / case(8).darc1).mean()


def test_the_shallow_section_keeps_the_two_kinds_of_noise_apart(noisy_runs):
    runs = noisy_runs.assign(noise=noisy_runs.noise / 2)
    for name in sharma.SETS:
        runs.assign(test_accuracy=0.25 + runs.index / 1e9).to_csv(f"sharma_shallow-{name}.csv")
        runs.assign(test_accuracy=0.75 + runs.index / 1e9).to_csv(f"sharma_shallow-{name}_feature.csv")
    means, data_sets, _ = report.section("sharma_shallow-*", Path()).text.split("\n\n")
    assert "| Jacobian | 25.0 | 25.0 |" in means
    assert [row.split(" | ")[3] for row in data_sets.splitlines()[2:]] == ["25.0", "25.0", "75.0"] * 4
