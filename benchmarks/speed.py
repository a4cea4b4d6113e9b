"""Times training steps of lit_rl and of a baseline on the same work, each in a process of its own."""

import argparse
import json
import resource
import subprocess
import sys
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import workloads
from workloads import WORKLOADS, Workload

SIDES = {"ours": "ours", "TRL": "with_trl", "plain": "plain"}
CUDA = torch.cuda.is_available()


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def measure(options: argparse.Namespace) -> dict[str, Any]:
    """One side of one workload, in this process. The first step warms up, and is not timed."""
    work = WORKLOADS[options.workloads[0]]
    work = replace(work, rows=work.rows * options.batch_factor)
    torch.manual_seed(0)
    model, tokenizer = workloads.load(work, options.from_config)
    rows = workloads.rows(work, options.pairs, tokenizer)
    operations = useful_operations(work, model, [tokenizer.encode(row["prompt"]) for row in rows[work.rows :]])
    ticks, phases = [], []

    def tick(seconds: dict[str, float] | None = None) -> None:
        ticks.append(now())
        phases.append(seconds or {})

    extra = {"micro_batch_size": options.micro_batch_size} if options.side == "ours" else {}
    import_module(SIDES[options.side]).train(work, model, tokenizer, rows, tick, **extra)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": (ticks[-1] - ticks[0]) / work.steps,
        "memory": (torch.cuda.max_memory_allocated() if CUDA else peak) / 1e9,
        "phases": {name: fmean(step[name] for step in phases[1:]) for name in phases[-1]},
        "operations": operations,
    }


def useful_operations(work: Workload, model: Any, prompts: list[list[int]]) -> float | None:
    """A step's arithmetic in linear layers, where its length is fixed: five passes, each prompt once.

    Sampling and the reference are a pass each, and the gradient is three.
    """
    if not work.online or work.stops or work.lora or model.config.is_encoder_decoder:
        return None
    head = model.get_output_embeddings().weight.numel()
    body = model.num_parameters(exclude_embeddings=True)
    responses = work.rows * work.group
    tokens = sum(map(len, prompts)) / work.steps + responses * (work.response - 1)
    return 5 * 2 * (body * tokens + head * responses * work.response)


def matmul_rate() -> float:
    """The best of several large fp32 products, by PyTorch's default kernel or the one that lit_rl chooses."""
    from lit_rl.models.kernels import product

    x = torch.randn(8192 if CUDA else 2048, 8192 if CUDA else 2048, device="cuda" if CUDA else "cpu")
    times = []
    for multiply in (torch.matmul, product) * 5:
        start = now()
        multiply(x, x)
        times.append(now() - start)
    return 2 * len(x) ** 3 / min(times)


def in_new_process(name: str, side: str, options: argparse.Namespace) -> dict[str, Any]:
    flags = [argument for argument in sys.argv[1:] if argument not in options.workloads]
    done = subprocess.run([sys.executable, __file__, name, "--side", side, *flags], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"The {side} side of {name} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(options: argparse.Namespace) -> None:
    rate = matmul_rate()
    machine = torch.cuda.get_device_name() if CUDA else f"{torch.get_num_threads()} CPU threads"
    print(f"{machine}. Seconds per step: mean (range over {options.rounds} rounds).\n")
    print("| Workload | Baseline | Its seconds | Ours | Speed-up | Its GB | Ours | Our phases | Share of matmul rate |")
    print("|---" * 9 + "|")
    for name in options.workloads:
        sides = WORKLOADS[name].baseline, "ours"
        rounds = [[in_new_process(name, side, options) for side in sides] for _ in range(options.rounds)]
        theirs, ours = zip(*rounds, strict=True)
        rate = max(rate, matmul_rate())  # One reading may fall in a moment when the machine is busy.
        times = [[run["seconds"] for run in runs] for runs in (theirs, ours)]
        cells = [name, sides[0], *(f"{fmean(t):.2f} ({min(t):.2f}–{max(t):.2f})" for t in times)]
        cells.append(f"{fmean(times[0]) / fmean(times[1]):.1f}×")
        cells += [f"{max(run['memory'] for run in runs):.1f}" for runs in (theirs, ours)]
        phases = [phase for phase in ("sample", "reference", "update") if phase in ours[0]["phases"]]
        cells.append(", ".join(f"{phase} {fmean(run['phases'][phase] for run in ours):.2f}" for phase in phases))
        work = ours[0]["operations"]
        cells.append(f"{work / fmean(times[1]) / rate:.0%} of {rate / 1e9:.0f} GFLOP/s" if work else "")
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=2, help="how often the two sides alternate")
    parser.add_argument("--from-config", action="store_true", help="use random weights, and download nothing")
    parser.add_argument("--pairs", type=Path, help="hh-rlhf rows as JSON Lines, for sft and dpo")
    parser.add_argument("--side", choices=list(SIDES), help="run one side of one workload, and print JSON")
    parser.add_argument("--batch-factor", type=int, default=1, help="multiply the rows in a batch")
    parser.add_argument("--micro-batch-size", type=int, help="for our side")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"There is no workload {', '.join(unknown)}. Choose from {', '.join(WORKLOADS)}.")
    if options.side:
        print(json.dumps(measure(options)))
    else:
        compare(options)


if __name__ == "__main__":
    main()
