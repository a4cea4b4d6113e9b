"""Trains one task in TRL and in lit_rl with the same settings, and compares how soon and how well they learn.

`train` makes one timed run and saves its weights as it goes. `report` scores those weights, deletes them, and plots
all the runs in the folder. docs/against-trl.md has the results.
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.race.tasks import DEVICE, TASKS, Task, classifier, positive
from lit_rl.models import kernels

CLOCKS = {"wall": time.perf_counter, "processor": time.process_time}


def train(task: Task, side: str, seed: int, folder: Path, now: Callable[[], float]) -> None:
    """The clock starts once the libraries are imported, the models are loaded and the rows are made."""
    from benchmarks.race.sides import SIDES

    kernels.MKL_IS_SLOW = False  # Equal kernels, as in speed.py.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model, tokenizer = task.load()
    kernels.use_fast_kernels(model)
    if task.reward is positive:
        classifier()
    rows = task.train(task.steps * task.batch_size, seed)
    folder.mkdir(parents=True, exist_ok=True)
    points: list[dict[str, Any]] = []
    seconds, started = 0.0, now()

    def tick(step: int) -> None:
        nonlocal seconds, started
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        seconds += now() - started
        points.append({"step": step, "samples": step * task.batch_size * task.group_size, "seconds": seconds})
        print(points[-1], flush=True)
        if step and step % task.score_every == 0:
            # Autocast rounds the matrices to bf16 before it multiplies them, so the files may as well be smaller.
            weights = {k: w.bfloat16() if task.bf16 and w.ndim == 2 else w for k, w in model.state_dict().items()}
            torch.save(weights, folder / f"{step}.pt")
        started = now()

    SIDES[side](task, model, tokenizer, rows, seed, tick)
    (folder / "run.json").write_text(json.dumps({"side": side, "seed": seed, "points": points}))


def score(task: Task, folder: Path) -> list[dict[str, Any]]:
    """All finished runs, with a score at each step whose weights were saved, and at step 0."""
    from benchmarks.race.scoring import Evaluator

    evaluator, untrained, runs = Evaluator(task), folder / "untrained.json", []
    if not untrained.exists():
        untrained.write_text(json.dumps(evaluator(evaluator.model.state_dict(), seed=0)))
    for file in sorted(folder.glob("*/run.json")):
        run = json.loads(file.read_text())
        run["points"][0] |= json.loads(untrained.read_text())
        for point in run["points"]:
            if (weights := file.with_name(f"{point['step']}.pt")).exists():
                point |= evaluator(torch.load(weights, map_location=DEVICE), seed=1000 * run["seed"] + point["step"])
                print(file.parent.name, point, flush=True)
                file.write_text(json.dumps(run))
                weights.unlink()
        runs.append(run)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["train", "report"])
    parser.add_argument("task", choices=list(TASKS))
    parser.add_argument("--side", choices=["TRL", "TRL-unlevelled", "lit_rl"], default="lit_rl")
    parser.add_argument("--seed", type=int, choices=range(100), default=1, metavar="0..99")
    parser.add_argument("--steps", type=int, help="in place of the task's")
    parser.add_argument("--clock", choices=list(CLOCKS), default="wall", help="processor suits a busy machine")
    parser.add_argument("--folder", type=Path, default=Path("runs/race"), help="finished runs there are reused")
    options = parser.parse_args()
    task, folder = TASKS[options.task], options.folder / options.task
    run = folder / f"{options.side}-{options.seed}"
    if options.command == "report":
        if not any(folder.glob("*/run.json")):
            parser.error(f"{folder} has no finished run. Make one with `train`.")
        from benchmarks.race.report import REPORTS

        REPORTS[options.task](score(task, folder), folder / f"race-{options.task}.png")
    elif (run / "run.json").exists():
        print(f"{run} is finished. Delete it to run it again.")
    else:
        train(replace(task, steps=options.steps or task.steps), options.side, options.seed, run, CLOCKS[options.clock])


if __name__ == "__main__":
    main()
