"""Times a first and a second start on a large file of prompts, with the growth of the process's own memory. Linux."""

import argparse
import os
import random
import re
import tempfile
import time
from pathlib import Path

from workloads import GPT2, WORDS

from lit_rl import RLOO
from lit_rl.datamodules import TextDataModule


def own_megabytes() -> float:
    """Without mapped files, which the system can drop at any time."""
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int)
    rows, generator, module = parser.parse_args().rows, random.Random(0), RLOO(GPT2)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LIT_RL_CACHE"], path = folder, Path(folder, "prompts.jsonl")
        with path.open("w") as file:
            file.writelines(f'{{"prompt": "{" ".join(generator.choices(WORDS, k=20))}"}}\n' for _ in range(rows))
        print(f"{rows} rows, {path.stat().st_size / 1e6:.0f} MB")
        before = own_megabytes()
        for name in ("First", "Second"):
            start, data = time.perf_counter(), TextDataModule(path)
            data.prepare_for(module, "fit")
            print(f"{name} start: {time.perf_counter() - start:.1f} s, {own_megabytes() - before:+.0f} MB")


if __name__ == "__main__":
    main()
