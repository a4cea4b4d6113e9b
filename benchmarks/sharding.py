"""Each rank's private memory in a sharded run on CPU processes, against its share of what training must hold.

    python -m benchmarks.sharding [--ranks 4] [--layers 8] [--width 1024] [--vocabulary 64] [--lora] [--nf4]

GRPO loads a random model that is stored in bf16, takes steps, saves, resumes in a new module, and exports. A rank's
share is its part of the weights, gradients, Adam's moments and the reference. Private memory is what Linux counts as
anonymous or as shared memory. It leaves out mapped files, which ranks share and the system can take back.
"""

import argparse
import gc
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LIMIT = 1.5


def private_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))


class Peaks:
    """The most that private memory has grown in each phase. A thread looks every two milliseconds."""

    def __init__(self) -> None:
        self.start, self.phases = private_bytes(), dict[str, int]()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        over, seen = threading.Event(), [private_bytes()]

        def watch() -> None:
            while not over.wait(0.002):
                seen[0] = max(seen[0], private_bytes())

        (thread := threading.Thread(target=watch)).start()
        try:
            yield
        finally:
            over.set()
            thread.join()
        self.phases[name] = max(seen[0], private_bytes()) - self.start


def write_model(folder: Path, layers: int, width: int, vocabulary: int) -> None:
    import torch
    import transformers

    from tests import tiny

    heads = {"num_attention_heads": max(width // 64, 1), "tie_word_embeddings": True, "eos_token_id": tiny.EOS}
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=vocabulary, **sizes, **heads)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)


def measure(model: Path, run: Path, ranks: int, precision: str = "32-true", **settings: object) -> dict[str, float]:
    """One rank's part. Returns its peak in each phase, and its share, in bytes."""
    import torch

    from lit_rl import GRPO, Sampling
    from lit_rl.callbacks import SafeCheckpoint
    from lit_rl.datamodules import TextDataModule
    from tests import tiny

    def new_module() -> GRPO:
        def reward(completions: list[str]) -> list[float]:
            return torch.rand(len(completions)).tolist()

        return GRPO(model, reward, group_size=2, kl_coef=0.1, sampling=Sampling(2), **settings)

    def fit(module: GRPO, steps: int, checkpoint: str | None) -> None:
        options = {"accelerator": "cpu", "devices": ranks, "strategy": "fsdp2", "precision": precision}
        trainer = tiny.trainer(steps, callbacks=[SafeCheckpoint()], default_root_dir=run, **options)
        trainer.fit(module, TextDataModule(["a", "so"] * ranks * 2, batch_size=1), ckpt_path=checkpoint)

    peaks = Peaks()
    with peaks.phase("load"):
        module = new_module()
    with peaks.phase("steps and save"):
        fit(module, 2, None)
    trained = sum(p.nbytes for p in module.parameters() if p.requires_grad)
    share = (sum(p.nbytes for p in module.parameters()) + 3 * trained) / ranks
    del module
    gc.collect()
    with peaks.phase("resume"):
        fit(module := new_module(), 3, "last")
    with peaks.phase("export"):
        module.export(run / "export")
        module.export(run / "merged", merge=True, dtype="bf16")
    return peaks.phases | {"share": share}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"ranks": 4, "layers": 8, "width": 1024, "vocabulary": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--nf4", action="store_true")
    parser.add_argument("--folder", type=Path, help="given to each rank by the first process")
    given = parser.parse_args(arguments)
    if given.folder:
        settings = {"lora": {"r": 8} if given.lora or given.nf4 else None, "quantize": "nf4" if given.nf4 else None}
        # A run on a tiny model first, so that the libraries' own code and caches are not counted.
        for name in ("tiny", "model"):
            found = measure(given.folder / name, given.folder / f"{name}-run", given.ranks, given.precision, **settings)
        (given.folder / f"{os.environ['LOCAL_RANK']}.json").write_text(json.dumps(found))
        return
    with tempfile.TemporaryDirectory(dir=".") as folder, socket.socket() as probe:
        write_model(Path(folder, "tiny"), 1, 64, 64)
        write_model(Path(folder, "model"), given.layers, given.width, given.vocabulary)
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "OMP_NUM_THREADS": "1"}
        probe.close()
        command = [sys.executable, "-m", "benchmarks.sharding", *arguments, f"--folder={folder}"]
        places = [{"LOCAL_RANK": str(rank), "WORLD_SIZE": str(given.ranks)} for rank in range(given.ranks)]
        processes = [subprocess.Popen(command, env=os.environ | shared | place) for place in places]
        if {process.wait() for process in processes} != {0}:
            sys.exit("A rank failed.")
        results = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(given.ranks)]
    share = results[0]["share"]
    print(f"A rank's share is {share / 1e6:.0f} MB. The growth of each rank's private memory, in shares:")
    worst = {phase: [result[phase] / share for result in results] for phase in results[0] if phase != "share"}
    for phase, ratios in worst.items():
        print(f"{phase:>15}  " + "  ".join(f"{ratio:.2f}" for ratio in ratios))
    if max(map(max, worst.values())) > LIMIT:
        sys.exit(f"That is above the limit of {LIMIT}.")


if __name__ == "__main__":
    main(sys.argv[1:])
