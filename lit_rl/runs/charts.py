"""The report's charts, each an SVG image in a data address."""

import base64
import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lit_rl.runs.history import Run
from lit_rl.terminal import visible

COLOURS = ("#1f6fb2", "#d9730d", "#2b8a3e", "#c2255c", "#6741d9", "#0b7285", "#846358", "#495057")
TITLES = {
    "loss": "Loss",
    "accuracy": "Accuracy",
    "kl": "KL (nats per response)",
    "entropy": "Entropy (nats per token)",
    "length": "Response length (tokens)",
    "turns": "Turns per episode",
    "tool_errors": "Tool errors per episode",
}
STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


def draw(runs: list[Run], passes: list[str]) -> Iterator[tuple[str, str]]:
    """The title and image of each chart that any run has numbers for."""
    names = {name for run in runs for row in run.metrics for name in row}
    parts = sorted({match[1] for name in names if (match := re.fullmatch("(?:train|val)/reward/(.*)", name))})
    plots: dict[str, Callable[..., None]] = {"Reward": partial(_curves, "step", "reward")}
    plots["Reward against KL"] = partial(_curves, "kl", "reward")
    plots |= {name: partial(_curves, "step", name) for name in passes}
    sources = sorted({match[1] for name in names if (match := re.fullmatch("(?:train|val)/(.*)/reward_std", name))})
    sources = [source for source in sources if "guidance_" not in source]  # ILQL's strengths have their own charts.
    plots |= {f"Reward on {source}": partial(_curves, "step", f"{source}/reward") for source in sources}
    plots |= {f"Reward part: {part}": partial(_curves, "step", f"reward/{part}") for part in parts}
    plots |= {title: partial(_curves, "step", name) for name, title in TITLES.items()}
    plots["Reward by guidance"] = partial(_sweep, "reward")
    plots["Language-model NLL by guidance"] = partial(_sweep, "nll")
    for title, plot in plots.items():
        with matplotlib.rc_context(STYLE):
            figure = Figure(figsize=(4.2, 2.6), layout="constrained")
            axes = figure.subplots()
            for number, run in enumerate(runs):
                plot(axes, run, COLOURS[number % len(COLOURS)])
            if axes.lines:
                axes.grid(alpha=0.25)
                figure.savefig(image := io.BytesIO(), format="svg")
                yield visible(title), "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _curves(x: str, y: str, axes: Any, run: Run, colour: str) -> None:
    training = {"alpha": 0.5, "linewidth": 1} if x == "step" else {"alpha": 0.3, "marker": ".", "linestyle": ""}
    for split, style in (("train", training), ("val", {"marker": "o", "linestyle": "--"})):
        keys = x if x == "step" else f"{split}/{x}", f"{split}/{y}"
        if points := [[row[key] for key in keys] for row in run.metrics if all(key in row for key in keys)]:
            axes.plot(*zip(*points, strict=True), color=colour, **style)
    axes.set_xlabel(TITLES.get(x, "Step"))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=x == "step"))


def _sweep(metric: str, axes: Any, run: Run, colour: str) -> None:
    """ILQL's last validation, at each strength."""
    latest = run.latest("val/guidance_")
    points = sorted((float(k.partition("/")[0]), v) for k, v in latest.items() if k.partition("/")[2] == metric)
    if points:
        axes.plot(*zip(*points, strict=True), color=colour, marker="o")
        axes.set_xlabel("Guidance β")
