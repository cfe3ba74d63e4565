"""The printed rows, and the plot of certified accuracy against training time."""

from statistics import mean
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.certified.rows import ROWS
from benchmarks.certified.training import CONTENDERS, Score, Setting


class Outcome(NamedTuple):
    """What one contender reached in one row."""

    setting: Setting
    seeds: list[Score]
    curve: list[Score]  # of ever longer runs with seed 0


def describe(name: str, outcomes: dict[str, Outcome]) -> str:
    row, means = ROWS[name], {}
    lines = [f"{name}: {row.source}, l2 radius {row.radius:.3g}, {row.epochs} epochs"]
    for contender, (setting, seeds, _) in outcomes.items():
        means[contender] = score = _mean(seeds)
        each = ", ".join(f"{seed.certified:.1%}" for seed in seeds)
        lines += [
            f"{contender} chose {setting}",
            f"{contender:<14} accuracy {score.accuracy:.1%}  certified {score.certified:.1%} ({each})  "
            f"training {score.seconds:.1f} s",
        ]
    if ours := means.get("lipreg"):
        lines += [
            _verdict(f"certified {ours.certified:.2%}", f"at least {row.target:.1%}", ours.certified >= row.target),
            _verdict(f"time {ours.seconds:.0f} s", f"at most {60 * row.minutes:g} s", ours.seconds <= 60 * row.minutes),
        ]
        if theirs := means.get("deel-torchlip"):
            shared_seeds = len(outcomes["deel-torchlip"].seeds)
            ours = _mean(outcomes["lipreg"].seeds[:shared_seeds])
            gap, share = 100 * (ours.certified - theirs.certified), ours.seconds / theirs.seconds
            lines += [
                _verdict(f"certified against torchlip {gap:+.2f} points", "at least 0", gap >= 0),
                _verdict(f"time against torchlip {share:.2f}x", "at most 0.5", share <= 0.5),
            ]
    return "\n  ".join(lines)


def _mean(scores: list[Score]) -> Score:
    return Score(*map(mean, zip(*scores, strict=True)))


def _verdict(measured: str, target: str, met: bool) -> str:
    return f"{measured} (target: {target}){'' if met else ' MISSED'}"


def plot(measured: dict[str, dict[str, Outcome]]) -> Figure:
    """A panel for each row. Each point is a whole run, with its own schedule."""
    figure = Figure(figsize=(4.2 * len(measured), 3.4), layout="constrained")
    for axes, (name, outcomes) in zip(
        figure.subplots(1, len(measured), squeeze=False)[0], measured.items(), strict=True
    ):
        for contender, outcome in outcomes.items():
            points = [(score.seconds, 100 * score.certified) for score in outcome.curve]
            axes.plot(*zip(*points, strict=True), "o-", color=f"C{list(CONTENDERS).index(contender)}", label=contender)
        axes.axhline(100 * ROWS[name].target, color="gray", linestyle=":", label="target")
        axes.set(title=f"{name}, l2 radius {ROWS[name].radius:.3g}", xlim=(0, None))
        axes.set(xlabel="training time (CPU seconds)", ylabel="certified test accuracy (%)")
        axes.legend(loc="lower right")
    return figure
