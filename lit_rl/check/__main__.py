"""Checks lit_rl's results on this machine, times a training step, and prints a report. It downloads nothing."""

import argparse
import hashlib
import logging
import platform
import sys
import time
import traceback
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch
import transformers

import lit_rl

# torch, transformers, lightning and peft do not bring xxhash. Any hash will do for files that end with the check.
if find_spec("xxhash") is None:
    sys.modules["xxhash"] = stand_in = ModuleType("xxhash")
    vars(stand_in).update(xxh3_128=hashlib.blake2b, xxh3_64_intdigest=zlib.crc32)

from lit_rl.check import invariants, ranks, seeing, subjects, timing

PACKAGE = Path(lit_rl.__file__).parent


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m lit_rl.check", description=__doc__)
    families = [*subjects.FAMILIES, *(subjects.SEEING if find_spec("PIL") else ())]
    parser.add_argument("--families", nargs="+", choices=families, default=families, help="the models to check")
    parser.add_argument("--size", choices=[*timing.SIZES, "none"], help="the model to time; by default what fits")
    parser.add_argument("--devices", type=int, help="how many to compare with one; by default every GPU")
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)  # The check starts itself with this, on each device.
    options, start = parser.parse_args(arguments), time.perf_counter()
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    # A CPU emulates bf16, which is too slow to time but gives the same rounding.
    has_bf16 = not on_gpu or torch.cuda.is_bf16_supported(including_emulation=False)
    precisions = ["32-true", "bf16-mixed"][: 1 + has_bf16]
    count = torch.cuda.device_count() if options.devices is None else options.devices
    if on_gpu and count > torch.cuda.device_count():
        parser.error(f"--devices is {count}, but there are only {torch.cuda.device_count()} GPUs.")
    if options.as_rank:
        ranks.train(options.as_rank, device, count, precisions)
        return 0
    checks = invariants.CHECKS | (invariants.NF4_CHECKS if find_spec("bitsandbytes") else {})

    print(*describe(device), "", f"Largest error on {', '.join(options.families)}", sep="\n")
    print(" " * 20 + "".join(f"{precision:>12}" for precision in precisions))
    failures: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        for name in checks:
            cells = [run_check(name, options.families, precision, device, failures) for precision in precisions]
            print(f"  {name:18}" + "".join(f"{cell:>12}" for cell in cells), flush=True)
        if not find_spec("bitsandbytes"):
            print("  nf4 was not checked, since bitsandbytes is not installed.")
        if not find_spec("PIL"):
            print("  Images were not checked, since Pillow is not installed.")
        if count > 1:
            print(f"\nError of {count} devices against one, over two steps with a resume between them", flush=True)
            with noting_failure(f"{count} devices", failures):
                for strategy, precision, error, limit in ranks.errors(device, count, precisions):
                    print(f"  {strategy:18}{precision:>12}{error:>12.0e}", flush=True)
                    judge(f"{strategy} ({precision})", error, limit, failures)
        if options.size != "none":
            print()
            with noting_failure("the timed step", failures):
                for line in timing.report(options.size or timing.size_for(device), device, on_gpu and has_bf16):
                    print(line, flush=True)

    print()
    for message in dict.fromkeys(str(w.message) for w in caught if Path(w.filename).is_relative_to(PACKAGE)):
        print(f"Warning: {message}")
    for failure in failures:
        print(f"FAILED {failure}")
    print(f"{len(failures)} failed" if failures else "All passed", f"in {time.perf_counter() - start:.0f} s.")
    return int(bool(failures))


def describe(device: torch.device) -> list[str]:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "lightning", "peft"))
    hardware = f"No GPU, so a CPU with {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware = f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}"
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return [f"lit_rl {lit_rl.__version__}, {libraries}", system, hardware]


def run_check(name: str, families: list[str], precision: str, device: torch.device, failures: list[str]) -> str:
    """Run one check on every family, and return its cell of the table."""
    check, limit = (invariants.CHECKS | invariants.NF4_CHECKS)[name]
    limit = invariants.FP32_LIMIT if precision == "32-true" else limit
    errors, earlier = [], len(failures)
    for family in families:
        with noting_failure(label := f"{name} ({family}, {precision})", failures):
            kind = seeing.SeeingCase if family in subjects.SEEING else invariants.Case
            errors.append(check(kind(family, precision, device)))
            judge(label, errors[-1], limit, failures)
    return "FAILED" if len(failures) > earlier else f"{max(errors):.0e}"


def judge(label: str, error: float, limit: float, failures: list[str]) -> None:
    if not error <= limit:  # NaN fails too.
        failures.append(f"{label}: an error of {error:.1e}, where {limit:g} is allowed")


@contextmanager
def noting_failure(label: str, failures: list[str]) -> Iterator[None]:
    """Note an exception, with the last line of lit_rl that it passed through, and go on."""
    try:
        yield
    except Exception as error:
        frames = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        *_, place = (f"{file.relative_to(PACKAGE)}:{line}" for file, line in frames if file.is_relative_to(PACKAGE))
        cause = str(error).strip().partition("\n")[0]
        failures.append(f"{label}: {type(error).__name__} at {place}: {cause}")


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sys.exit(main())
