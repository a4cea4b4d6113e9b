"""Kills a two-process PPO run with SIGKILL at random moments, and compares it with an undisturbed run.

Run it from the repository's root, as `python -m benchmarks.kills`.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tests.distributed import launching


def variety(completions: list[str]) -> list[float]:
    return [len(set(text)) / 8 for text in completions]


def command(folder: Path, steps: int) -> list[str]:
    model = {
        "policy": {"class_path": "lit_rl.datamodules.walk_policy", "init_args": {"layers": 1, "width": 64}},
        "tokenizer": {"class_path": "lit_rl.datamodules.walk_tokenizer"},
        "reward": "benchmarks.kills.variety",
        "sampling": {"max_new_tokens": 8},
        "lr": 1e-3,
        "kl_target": 1.0,
    }
    flags = {
        "model": json.dumps({"class_path": "PPO", "init_args": model}),
        "data.train": json.dumps(list("bcdefghijkl")),
        "data.batch_size": 2,
        "trainer.devices": 2,
        "trainer.accelerator": "cpu",
        "trainer.max_steps": steps,
        "trainer.default_root_dir": folder,
        "checkpoint.every_n_steps": 2,
        "ckpt_path": "last",
    }
    return ["lit_rl", "fit", *(f"--{name}={value}" for name, value in flags.items())]


def wait(processes: list, folder: Path, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 600
    while not condition():
        if not processes[0].is_alive() or time.monotonic() > deadline:
            sys.exit(f"The run ended or hung:\n{launching.outputs_in(folder.parent, 1)[0][-3000:]}")
        time.sleep(0.0005)


def kill_once(folder: Path, steps: int, while_saving: bool, generator: random.Random) -> bool:
    """Returns whether a checkpoint was half written."""
    last, partial = folder / "checkpoints/last.ckpt", folder / "checkpoints/.last.ckpt.partial"
    before = last.exists() and last.stat().st_mtime_ns
    with launching.started([command(folder, steps)] * 2, folder.parent, launching.ranks(2)) as processes:
        wait(processes, folder, lambda: last.exists() and last.stat().st_mtime_ns != before)
        if while_saving:
            wait(processes, folder, partial.exists)
        else:
            time.sleep(generator.uniform(0, 0.2))
    return partial.exists()


def main(args: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kills = parser.parse_args(args).kills
    steps, generator = 8 * kills + 12, random.Random(0)
    with tempfile.TemporaryDirectory() as root:
        calm, killed = Path(root, "calm"), Path(root, "killed")
        torn = sum(kill_once(killed, steps, number % 2 == 0, generator) for number in range(kills))
        for folder in (calm, killed):
            launching.run([command(folder, steps)] * 2, folder.parent, launching.ranks(2), timeout=600)
        for name in ("export/model.safetensors", "export/heads.safetensors", "samples.jsonl"):
            if (calm / name).read_bytes() != (killed / name).read_bytes():
                sys.exit(f"{name} differs.")
    print(f"After {kills} kills, {torn} of them during a save, the weights and samples are identical.")


if __name__ == "__main__":
    main()
