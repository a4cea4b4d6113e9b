"""One self-contained HTML page about some runs. It has no script, and fetches nothing."""

import os
from pathlib import Path
from typing import Any

import yaml

from lit_rl.errors import require
from lit_rl.runs import charts
from lit_rl.runs.folder import CONFIG, METRICS, read_metrics
from lit_rl.runs.history import PHASES, Run
from lit_rl.runs.page import render

HEADLINES = ("reward", "kl", "loss", "accuracy", "f1", "auroc")


def report(folders: list[Path]) -> str:
    root = Path(os.path.commonpath([folder.resolve().parent for folder in folders]))
    runs = [_read(folder, str(folder.resolve().relative_to(root))) for folder in folders]
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "trainer.default_root_dir")
    settings = {key: [str(run.settings.get(key, "–")) for run in runs] for key in keys}
    passes = _passes(runs)
    return render(
        "runs/report.html",
        runs=runs,
        colours=charts.COLOURS,
        headlines=[name for name in HEADLINES if any(name in run.latest("val/") for run in runs)] + passes,
        phases=[phase for phase in PHASES if any(run.seconds[phase] for run in runs)],
        charts=list(charts.draw(runs, passes)),
        differences={key: values for key, values in settings.items() if len(set(values)) > 1},
    )


def _passes(runs: list[Run]) -> list[str]:
    """pass@1 and each run's largest k. They say nothing of a reward that never reaches 1, and are then left out."""
    if not any(row.get("val/pass@1") for run in runs for row in run.metrics):
        return []
    largest = (max(map(int, filter(str.isdecimal, run.latest("val/pass@"))), default=1) for run in runs)
    return [f"pass@{k}" for k in sorted({1, *largest})]


def _read(folder: Path, name: str) -> Run:
    require(
        (folder / METRICS).is_file() or (folder / CONFIG).is_file(),
        f"{folder} is not a run folder: it has no {METRICS}. In Python, add the MetricsLogger callback.",
    )
    config = yaml.safe_load((folder / CONFIG).read_bytes()) if (folder / CONFIG).is_file() else {}
    metrics, settings = read_metrics(folder / METRICS), _flat(config)
    rates = [row["train/lr"] for row in metrics if "train/lr" in row]
    if rates and settings.get("model.lr") is None:  # The config leaves it to the default, which a schedule peaks at.
        settings["model.lr"] = float(f"{max(rates):.6g}")
    return Run(name, folder, metrics, settings)


def _flat(value: Any, path: str = "") -> dict[str, Any]:
    if isinstance(value, list) and all(isinstance(item, dict) and "class_path" in item for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path.removeprefix(".").replace(".init_args", ""): value}
    return {key: item for name, part in value.items() for key, item in _flat(part, f"{path}.{name}").items()}
