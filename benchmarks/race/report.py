"""Tables and plots of scored runs. A side's curve is the mean over its seeds at each scored step."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

TARGET = 0.6
COLOURS = {"TRL": "C1", "lit_rl": "C0", "TRL-unlevelled": "C2"}
Curve = dict[str, np.ndarray]


def curves_of(runs: list[dict[str, Any]]) -> dict[str, dict[str, Curve]]:
    """Side → "seed 1", ... and "mean" → figure → its value at each scored step."""
    sides: dict[str, dict[str, Curve]] = {}
    for run in runs:
        points = [point | {"minutes": point["seconds"] / 60} for point in run["points"] if "reward" in point]
        curve = {name: np.array([point[name] for point in points]) for name in points[0]}
        sides.setdefault(run["side"], {})[f"seed {run['seed']}"] = curve
    for curves in sides.values():
        seeds = list(curves.values())
        length = min(len(curve["step"]) for curve in seeds)
        curves["mean"] = {name: np.mean([curve[name][:length] for curve in seeds], 0) for name in seeds[0]}
    return sides


def at_target(curve: Curve, name: str) -> float:
    """The figure `name` where straight lines between the scored steps first reach the target. NaN if they never do."""
    reached = np.flatnonzero(curve["reward"] >= TARGET)
    if not len(reached):
        return math.nan
    around = slice(max(reached[0] - 1, 0), reached[0] + 1)
    return float(np.interp(TARGET, curve["reward"][around], curve[name][around]))


def plot(sides: dict[str, dict[str, Curve]], across: dict[str, str], reward: str) -> Figure:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, (name, label) in zip(figure.subplots(1, 2, sharey=True), across.items(), strict=True):
        for side, curves in sides.items():
            for which, curve in curves.items():
                style: Any = {"label": side, "marker": "."} if which == "mean" else {"alpha": 0.3, "linewidth": 0.8}
                axes.plot(curve[name], curve["reward"], color=COLOURS[side], **style)
        axes.set(xlabel=label)
    figure.axes[0].set(ylabel=reward)
    figure.axes[0].legend(frameon=False, loc="lower right")
    return figure


def reasoning(runs: list[dict[str, Any]], image: Path) -> None:
    sides = curves_of(runs)
    print("| Run | Seconds to 60% | Samples to 60% | pass@1 at the end | Seconds in all |\n" + "|---" * 5 + "|")
    for side, curves in sides.items():
        for which, curve in curves.items():
            reached = f"{at_target(curve, 'seconds'):.1f} | {at_target(curve, 'samples'):.0f}"
            print(f"| {side}, {which} | {reached} | {curve['reward'][-1]:.1%} | {curve['seconds'][-1]:.1f} |")
    figure = plot(sides, {"minutes": "Minutes", "samples": "Responses sampled"}, "pass@1 on unseen problems")
    for axes in figure.axes:
        axes.axhline(TARGET, color="grey", linestyle=":", linewidth=1)
    figure.savefig(image, dpi=100)


def quickstart(runs: list[dict[str, Any]], image: Path) -> None:
    sides = curves_of(runs)
    print("| Run | P(positive) at the end | KL at the end | Seconds in all |\n" + "|---" * 4 + "|")
    for side, curves in sides.items():
        for which, curve in curves.items():
            print(
                f"| {side}, {which} | {curve['reward'][-1]:.3f} | {curve['kl'][-1]:.2f} | {curve['seconds'][-1]:.0f} |"
            )
    figure = plot(sides, {"kl": "KL (nats per response)", "minutes": "Minutes"}, "P(positive) on unseen prompts")
    figure.savefig(image, dpi=100)


REPORTS = {"reasoning": reasoning, "quickstart": quickstart}
