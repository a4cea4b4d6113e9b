"""Compares `lit-rl plan` with the peak that `lit-rl fit` then reaches, for six set-ups on a CPU.

    python benchmarks/memory.py [SETUP ...] [--shape other]

Each fit is two GRPO steps of a random model, with a checkpoint and an export, in a process of its own. It needs Linux.

- `device_bytes` is compared with the most memory that the process had allocated during its steps, less what it had
  before it loaded the model. glibc counts that, and is asked every 4 ms.
- `host_bytes` is compared with the peak resident memory of all the processes, from their start to their end.

The count was worked out on the shape `other`. The manual reports the shape `reported`, which played no part in that.
"""

import ctypes
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import lightning as L
import transformers
from large import write_model

from lit_rl.cli import main as command

NAMES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
# A family, its sizes, whether its head is tied, and the tokens of a prompt, a response and a long response.
SHAPES = {
    "reported": ("qwen2", (512, 2048, 10, 8, 2, 32000), True, (24, 40, 400)),
    "other": ("llama", (640, 1536, 7, 10, 5, 16000), False, (40, 24, 300)),
}
LORA = ["--model.lora.r=16"]
SHORT = ["--model.sampling.min_new_tokens=3", "--model.sampling.max_new_tokens=3"]  # Each token takes many gathers.
SETUPS = {
    "full": [],
    "lora": LORA,
    "nf4": [*LORA, "--model.quantize=nf4"],
    "checkpointing": [*LORA, "--model.activation_checkpointing=true", "--data.batch_size=3"],
    "long": [*LORA, "--data.batch_size=1"],
    "sharded": ["--trainer.strategy=fsdp2", "--trainer.devices=2", *SHORT],
}


class Heap(ctypes.Structure):
    """What `mallinfo2` returns."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in ("arena", *"abc", "mapped", *"de", "used", *"fg"))


def allocated() -> int:
    heap = LIBC.mallinfo2()
    return heap.used + heap.mapped


LIBC = ctypes.CDLL(None)
LIBC.mallinfo2.restype = Heap


class Watch(L.Callback):
    """Writes its process's two peaks into the run folder."""

    before = 0

    def on_train_start(self, *_: Any) -> None:
        self.peak, self.going = 0, True
        threading.Thread(target=self.watch, daemon=True).start()

    def watch(self) -> None:
        while self.going:
            self.peak = max(self.peak, allocated())
            time.sleep(0.004)

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        self.going = trainer.global_step < trainer.max_steps

    def teardown(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        resident = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        file = Path(trainer.default_root_dir, f"peak-{trainer.global_rank}.json")
        file.write_text(json.dumps([self.peak - self.before, resident]))


def checksum(completions: list[str], **_: object) -> list[int]:
    return [sum(map(ord, text)) % 11 for text in completions]


def compare(name: str, folder: Path, lengths: tuple[int, int, int]) -> str:
    prompt, reply, run = lengths[0], lengths[2 if name == "long" else 1], folder / name
    rows = [{"prompt": " ".join(str(1 + row + i) for i in range(prompt))} for row in range(6)]
    (folder / "rows.json").write_text(json.dumps(rows))
    flags = ["--model=GRPO", f"--model.policy={folder / 'model'}", "--model.reward=__main__.checksum"]
    flags += ["--model.group_size=4", *(f"--model.sampling.{end}_new_tokens={reply}" for end in ("min", "max"))]
    flags += [f"--data.train={folder / 'rows.json'}", "--data.batch_size=2", "--trainer.accelerator=cpu"]
    flags += ["--trainer.max_steps=2", f"--trainer.default_root_dir={run}", *SETUPS[name]]
    command(["plan", *flags, f"--output={folder / 'plan.json'}"])
    fit = [sys.executable, __file__, "fit", *flags, "--trainer.callbacks+=__main__.Watch"]
    subprocess.run(fit, check=True, stdout=subprocess.DEVNULL)
    plan = json.loads((folder / "plan.json").read_text())
    tensors, resident = zip(*(json.loads(file.read_text()) for file in run.glob("peak-*.json")), strict=True)
    pairs = (plan["device_bytes"], max(tensors)), (plan["host_bytes"], sum(resident))
    return f"| {name} | " + " | ".join(f"{a / 1e6:,.0f} | {b / 1e6:,.0f} | {a / b - 1:+.0%}" for a, b in pairs) + " |"


def main() -> None:
    parser = ArgumentParser()
    parser.add_argument("setups", nargs="*", default=list(SETUPS))
    parser.add_argument("--shape", choices=SHAPES, default="reported")
    options = parser.parse_args()
    family, sizes, tied, lengths = SHAPES[options.shape]
    settings = dict(zip(NAMES.split(), sizes, strict=True)) | {"tie_word_embeddings": tied, "eos_token_id": 0}
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder, "model"), transformers.AutoConfig.for_model(family, **settings))
        lines = [compare(name, Path(folder), lengths) for name in options.setups]
    print("| Set-up | Device, planned MB | Measured | Error | Host, planned MB | Measured | Error |", *lines, sep="\n")


if __name__ == "__main__" and sys.argv[1:2] == ["fit"]:
    import bitsandbytes  # noqa: F401  Libraries are not tensors, so they are imported before the count starts.
    import peft  # noqa: F401

    import lit_rl.cli.app  # noqa: F401

    Watch.before = allocated()
    command(sys.argv[1:])
elif __name__ == "__main__":
    main()
