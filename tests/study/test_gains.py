import numpy as np
import pandas as pd
import pytest
from scipy import stats

from lipreg.study.gains import paired_gains
from lipreg.study.verdict import verdict

BASELINES = ["None", "Early stopping"]
SAMPLE = {"test_rows": 10_000, "overlap": 0.25, "guess": 0.5}
WOBBLE = np.array([0.0, 0.01, -0.01, 0.02, -0.02])


def gains_of(sample=SAMPLE, noise=(0.0,), **by_score):
    """Takes, for each score, each method's values by seed."""
    first = next(iter(by_score.values()))
    rows = [
        {"method": method, "noise": level, "seed": seed}
        | {f"test_{name}": values[method][seed] for name, values in by_score.items()}
        for level in noise
        for method in first
        for seed in range(len(first[method]))
    ]
    return paired_gains(pd.DataFrame(rows), BASELINES, list(by_score), sample)


def flat(none, early_stopping, **methods):
    return {"None": np.full(5, none), "Early stopping": np.full(5, early_stopping)} | {
        name: value + WOBBLE for name, value in methods.items()
    }


def test_the_interval_is_a_paired_t_widened_for_shared_rows_and_for_every_comparison():
    random = np.random.default_rng(0)
    scores = {
        name: mean + random.normal(0, 0.02, 6)
        for name, mean in zip([*BASELINES, "A", "B"], (0.7, 0.8, 0.9, 0.8), strict=True)
    }
    gains = gains_of(accuracy=scores, noisy_accuracy=scores, noise=(0.0, 1.0))
    assert len(gains) == 8
    for gain in gains.itertuples():
        low, high = stats.ttest_rel(scores[gain.method], scores["Early stopping"]).confidence_interval(1 - 0.05 / 8)
        middle, half = (low + high) / 2, (high - low) / 2 * (1 + 6 * 0.25) ** 0.5
        assert (gain.low, gain.gain, gain.high) == pytest.approx((middle - half, middle, middle + half))


def test_each_score_has_its_own_better_baseline_and_less_error_is_a_gain():
    gains = gains_of(accuracy=flat(0.9, 0.8, A=0.9), calibration_error=flat(0.4, 0.3, A=0.1))
    assert gains["baseline"].tolist() == BASELINES
    assert gains["gain"].tolist() == pytest.approx([0, 0.2])
    assert gains["clear"].tolist() == [False, True]


def test_one_more_right_row_on_every_seed_is_no_clear_gain():
    scores = {"None": [0.9] * 5, "Early stopping": [0.9] * 5, "A": [0.925] * 5}
    (gain,) = gains_of(SAMPLE | {"test_rows": 40}, accuracy=scores).itertuples()
    assert gain.low < 0 < gain.gain


def test_an_attack_on_part_of_the_test_rows_has_the_interval_of_that_part():
    scores = {"None": [0.9] * 5, "Early stopping": [0.9] * 5, "A": [0.904] * 5}  # 40 of 10,000 rows, or 2 of 500
    assert gains_of(accuracy=scores, attacked_accuracy=scores)["clear"].tolist() == [True, False]


def test_a_method_that_lost_a_seed_or_only_guesses_has_no_clear_gain():
    accuracy, attacked = flat(0.9, 0.9, Lucky=0.9, Constant=0.5), flat(0.1, 0.1, Lucky=0.8, Constant=0.5)
    accuracy["Lucky"] = accuracy["Lucky"][:4]
    gains = gains_of(accuracy=accuracy, attacked_accuracy=attacked)
    assert (gains["low"][2:] > 0).all()
    assert not gains["clear"].any()


def test_the_verdict_names_the_gain_its_price_and_what_does_not_help():
    gains = gains_of(
        accuracy=flat(0.9, 0.95, Jacobian=0.85, Clipping=0.95, Dropout=0.95),
        noisy_accuracy=flat(0.8, 0.8, Jacobian=0.8, Clipping=0.8, Dropout=0.8),
        attacked_accuracy=flat(0.2, 0.3, Jacobian=0.68, Clipping=0.5, Dropout=0.3),
    )
    assert verdict(gains) == [
        "No method clearly beats early stopping on accuracy or under test-time noise.",
        "Under attack, Jacobian gains 38.0 points (32.0 to 44.0) over early stopping, "
        "but loses 10.0 points (4.2 to 15.8) on accuracy; Clipping gains too.",
        "Nothing clear is gained by Dropout.",
    ]


def test_the_verdict_joins_noise_levels_and_asks_for_seeds():
    scores = flat(0.9, 0.9, A=0.9)
    assert verdict(gains_of(accuracy=scores, noise=(0.0, 2.0))) == [
        "At noise 0 and 2: no method clearly beats early stopping on accuracy."
    ]
    for seeds, advice in ((1, "one seed cannot tell"), (3, "use 5 or more")):
        assert advice in verdict(gains_of(accuracy={name: values[:seeds] for name, values in scores.items()}))[-1]


def study_of_random_labels(random, seeds, share, rows=150, methods=6):
    """Ridge classifiers stand in for networks. As in a study, each seed splits the same rows anew."""
    x, y = random.normal(size=(rows, 8)), np.where(random.random(rows) < share, 1, -1)
    accuracy, attacked = ({name: [] for name in [*BASELINES, *"ABCDEF"[:methods]]} for _ in range(2))
    for _ in range(seeds):
        order = random.permutation(rows)
        order = order[np.argsort(y[order], kind="stable")]  # so that every fifth row is a stratified sample
        test, train = order[::5], np.concatenate([order[start::5] for start in (2, 3, 4)])
        for number, name in enumerate(accuracy):
            used = x[:, : 8 - number]
            penalty = 3.0**number * np.eye(used.shape[1])
            w = np.linalg.solve(used[train].T @ used[train] + penalty, used[train].T @ y[train])
            margins = y[test] * (used[test] @ w + y[train].mean())
            accuracy[name].append(np.mean(margins > 0))
            attacked[name].append(np.mean(margins > np.linalg.norm(w)))
    sample = {"test_rows": len(test), "overlap": 1 / 3, "guess": max(np.mean(y[test] > 0), np.mean(y[test] < 0))}
    return gains_of(sample, accuracy=accuracy, attacked_accuracy=attacked)


def test_at_most_one_study_of_random_labels_in_twenty_names_a_winner():
    random = np.random.default_rng(0)
    studies = [study_of_random_labels(random, seeds, share) for seeds in (2, 5, 20) for share in (0.5, 0.7) * 20]
    assert np.mean([gains["clear"].any() for gains in studies]) <= 0.05
    assert np.mean([(gains.query("metric == 'test_accuracy'")["low"] > 0).any() for gains in studies]) <= 0.05
    # The test can fail: a nearly constant output truly withstands an attack, and would often be named for that.
    assert np.mean([(gains["low"] > 0).any() for gains in studies]) > 0.1
