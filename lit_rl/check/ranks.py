"""Several devices must train as one does. The ranks are new processes, which leave their checkpoints in a folder."""

import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning.pytorch.callbacks import LambdaCallback

from lit_rl import DPO, GRPO
from lit_rl.check import subjects
from lit_rl.check.invariants import FP32_LIMIT, ONLINE, PAIRS, TEXTS, Case, distance, weights

STRATEGIES = ("ddp", "fsdp2")
PATIENCE = 600  # seconds, after which the ranks are taken to hang
# In bf16 rounding may change a sampled token, after which two runs part ways. DPO samples nothing.
RUNS: dict[str, tuple[Any, dict[str, Any], list[Any], float]] = {
    "32-true": (GRPO, ONLINE, TEXTS, FP32_LIMIT),
    "bf16-mixed": (DPO, {}, PAIRS, 0.1),
}


def new_module(precision: str) -> Any:
    """It is made on the CPU, since a rank does not yet know its device."""
    algorithm, settings, *_ = RUNS[precision]
    return Case("llama", precision, torch.device("cpu")).module(algorithm, **settings)


def train(folder: str, device: torch.device, count: int, precisions: list[str]) -> None:
    """One rank's part: a step, a checkpoint, and one more step of a new module."""
    for strategy, precision in product(STRATEGIES, precisions):
        first, second = (f"{folder}/{strategy}-{precision}-{step}.ckpt" for step in (1, 2))
        for steps, resume, path in ((1, None, first), (2, first, second)):
            saving = LambdaCallback(on_train_end=lambda trainer, _, path=path: trainer.save_checkpoint(path))
            options: Any = {"devices": count, "strategy": strategy, "precision": precision, "callbacks": [saving]}
            subjects.fit(new_module(precision), RUNS[precision][2], device, steps, resume, **options)


def errors(device: torch.device, count: int, precisions: list[str]) -> Iterator[tuple[str, str, float, float]]:
    """For each strategy and precision: how far its two steps were from one device's, and how far they may be."""
    with TemporaryDirectory() as folder:
        launch(count, folder)
        for precision in precisions:
            algorithm, _, rows, limit = RUNS[precision]
            start = weights(alone := new_module(precision))
            subjects.fit(alone, rows, device, steps=2, precision=precision)
            for strategy in STRATEGIES:
                found = algorithm.load_from_checkpoint(f"{folder}/{strategy}-{precision}-2.ckpt")
                yield strategy, precision, distance(weights(found) - start, weights(alone) - start), limit


def launch(count: int, folder: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["torch.distributed.run", f"--nproc-per-node={count}", "--master-addr=127.0.0.1"]
    command = [sys.executable, "-m", *torchrun, f"--master-port={port}", "-m", "lit_rl.check"]
    paths = os.pathsep.join(filter(None, (str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH"))))
    options: Any = {"env": os.environ | {"PYTHONPATH": paths}, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*command, f"--devices={count}", f"--as-rank={folder}"], text=True, **options) as ranks:
        try:
            output = ranks.communicate(timeout=PATIENCE)[0]
        except subprocess.TimeoutExpired:
            ranks.terminate()  # torchrun passes it on.
            ranks.communicate()
            raise TimeoutError(f"the ranks had not finished after {PATIENCE} s") from None
    if ranks.returncode:
        cause = re.search(r"\w*(Error|Exception): .*", output)
        raise ChildProcessError(cause[0] if cause else f"the ranks ended with the code {ranks.returncode}")
