"""Times training steps of lit_rl and of a baseline on the same work. Each has a process, and they step in turn."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import workloads
from workloads import WORKLOADS, Workload

from lit_rl.models import kernels
from lit_rl.models.allocator import keep_freed_memory

SIDES = {"ours": "ours", "TRL": "with_trl", "plain": "plain"}
CUDA = torch.cuda.is_available()


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def chosen(name: str, options: argparse.Namespace) -> Workload:
    work = WORKLOADS[name]
    changes = {"rows": work.rows * options.batch_factor, "response": options.response or work.response}
    return replace(work, **changes, bf16=options.precision == "bf16", steps=options.rounds)


def level(model: Any, options: argparse.Namespace) -> None:
    """Give a baseline what lit_rl sets up around a model, or take it from both sides where that cannot be done."""
    if options.kernels == "equal":
        kernels.MKL_IS_SLOW = False  # TRL's output head would not get oneDNN, so nobody does.
        kernels.use_fast_kernels(model)
        torch.backends.cuda.enable_cudnn_sdp(False)
    if options.allocator == "equal":
        keep_freed_memory(True)


def measure(options: argparse.Namespace) -> None:
    """One side of one workload, in this process. It prints a line of JSON for each step. The first warms up."""
    work = chosen(options.workloads[0], options)
    torch.manual_seed(0)
    model, tokenizer = workloads.load(work, options.from_config)
    level(model, options)
    rows = workloads.rows(work, options.pairs, tokenizer)
    needs = needed(work, model, (tokenizer.encode(row["prompt"]) for row in rows[work.rows :]))
    started = now()

    def tick(phases: dict[str, float] | None = None) -> None:
        nonlocal started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        memory = (torch.cuda.max_memory_allocated() if CUDA else peak) / 1e9
        print("\n" + json.dumps({"seconds": now() - started, "memory": memory, "phases": phases} | needs), flush=True)
        if options.paced:
            input()
        started = now()

    ours = {name: getattr(options, name) for name in ("micro_batch_size", "micro_batch_tokens", "cuda_graphs")}
    extra = {"ours": ours, "TRL": {"equal": options.kernels == "equal"}}.get(options.side, {})
    import_module(SIDES[options.side]).train(work, model, tokenizer, rows, tick, **extra)


def needed(work: Workload, model: Any, prompts: Iterator[list[int]]) -> dict[str, float]:
    """A step's arithmetic in linear layers and in attention, and the GB of its cache, where its length is fixed.

    It is five passes, with each prompt once: sampling and the reference are a pass each, and the gradient is three.
    Without KL there is no reference, and a flat group then needs no gradient.
    """
    config = model.config
    if not work.online or work.stops or work.lora or work.model in (workloads.T5, workloads.VLM):
        return {}
    head = model.get_output_embeddings().weight.numel()
    body = model.num_parameters(exclude_embeddings=True)
    prompt = fmean(map(len, prompts))
    tokens = work.rows * prompt + sum(length - 1 for length in work.lengths)
    pairs = work.rows * prompt**2 / 2 + sum((length - 1) * (prompt + length / 2) for length in work.lengths)
    width = config.num_hidden_layers * config.hidden_size
    cached = width * getattr(config, "num_key_value_heads", config.num_attention_heads) / config.num_attention_heads
    passes = 5 if work.kl_coef else 1 + 3 * (0.5 if work.flat else 1)
    return {
        "operations": passes * 2 * (body * tokens + head * sum(work.lengths)),
        "attention": passes * 4 * width * pairs,
        "cache": (work.slots or len(work.lengths)) * (prompt + work.response) * 2 * cached * (4 - 2 * work.bf16) / 1e9,
    }


def matmul_rate(bf16: bool) -> float:
    """The best of several large products, by PyTorch's default kernel or the one that lit_rl chooses."""
    size = 8192 if CUDA else 2048
    x = torch.randn(size, size, device=workloads.DEVICE, dtype=torch.bfloat16 if bf16 else torch.float32)
    times = []
    for multiply in (torch.matmul, kernels.product) * 5:
        start = now()
        multiply(x, x)
        times.append(now() - start)
    return 2 * len(x) ** 3 / min(times)


def steps_of(name: str, side: str, options: argparse.Namespace, *more: str) -> Iterator[dict[str, Any]]:
    """Each step's figures, from a new process that does nothing until the next are asked for."""
    flags = [argument for argument in sys.argv[1:] if argument not in options.workloads]
    command = [sys.executable, __file__, name, "--side", side, "--paced", *flags, *more]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryFile("w+") as errors, subprocess.Popen(command, stderr=errors, **pipes) as process:
        for line in process.stdout:
            if line.startswith('{"seconds"'):
                yield json.loads(line)
                print(file=process.stdin, flush=True)
        if process.wait():
            errors.seek(0)
            sys.exit(f"The {side} side of {name} failed:\n{errors.read()[-3000:]}")


def tenfold(options: argparse.Namespace) -> None:
    """Our side alone, with the response as it is and ten times as long."""
    print("| Workload | Response | Seconds | GFLOP | GFLOP/s | Peak GB | Cache's GB |")
    print("|---" * 7 + "|")
    for name in options.workloads:
        response = chosen(name, options).response
        for length in (response, 10 * response):
            runs = list(steps_of(name, "ours", options, f"--response={length}"))[1:]
            run = runs[-1] | {"seconds": fmean(run["seconds"] for run in runs)}
            work = (run["operations"] + run["attention"]) / 1e9
            figures = f"{run['seconds']:.2f} | {work:.0f} | {work / run['seconds']:.0f} | {run['memory']:.2f}"
            print(f"| {name} | {length} | {figures} | {run['cache']:.2f} |", flush=True)


def compare(options: argparse.Namespace) -> None:
    bf16 = options.precision == "bf16"
    rate = matmul_rate(bf16)
    machine = torch.cuda.get_device_name() if CUDA else f"{torch.get_num_threads()} CPU threads"
    print(f"{machine}, {options.precision}, {options.kernels} kernels, {options.allocator} allocator.")
    print(f"Seconds per step: mean (range over {options.rounds} rounds).\n")
    print("| Workload | Baseline | Its seconds | Ours | Speed-up | Its GB | Ours | Our phases | Share of matmul rate |")
    print("|---" * 9 + "|")
    for name in options.workloads:
        sides = WORKLOADS[name].baseline, "ours"
        rounds = list(zip(*(steps_of(name, side, options) for side in sides), strict=True))[1:]  # after the warm-up
        theirs, ours = zip(*rounds, strict=True)
        rate = max(rate, matmul_rate(bf16))  # One reading may fall in a moment when the machine is busy.
        times = [[run["seconds"] for run in runs] for runs in (theirs, ours)]
        cells = [name, sides[0], *(f"{fmean(t):.2f} ({min(t):.2f}–{max(t):.2f})" for t in times)]
        cells.append(f"{fmean(times[0]) / fmean(times[1]):.2f}×")
        cells += [f"{runs[-1]['memory']:.2f}" for runs in (theirs, ours)]
        phases = [phase for phase in ("sample", "reference", "update") if phase in ours[0]["phases"]]
        cells.append(", ".join(f"{phase} {fmean(run['phases'][phase] for run in ours):.2f}" for phase in phases))
        work = ours[0].get("operations")
        cells.append(f"{work / fmean(times[1]) / rate:.0%} of {rate / 1e9:.0f} GFLOP/s" if work else "")
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    small = [name for name, work in WORKLOADS.items() if work.model != workloads.LLAMA]
    parser.add_argument("workloads", nargs="*", default=small, help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="the timed steps of each side")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="bf16 is autocast, for a GPU")
    parser.add_argument("--kernels", choices=["equal", "own"], default="equal", help="own: as each side comes")
    parser.add_argument("--allocator", choices=["equal", "own"], default="own", help="equal: both keep freed memory")
    parser.add_argument("--from-config", action="store_true", help="use random weights, and download nothing")
    parser.add_argument("--pairs", type=Path, help="hh-rlhf rows as JSON Lines, for sft and dpo")
    parser.add_argument("--side", choices=list(SIDES), help="run one side of one workload, and print JSON")
    parser.add_argument("--paced", action="store_true", help="with --side, wait for a line of input after each step")
    parser.add_argument("--batch-factor", type=int, default=1, help="multiply the rows in a batch")
    parser.add_argument("--micro-batch-size", type=int, help="for our side")
    parser.add_argument("--micro-batch-tokens", type=int, help="for our side")
    parser.add_argument("--cuda-graphs", action=argparse.BooleanOptionalAction, help="for our side")
    parser.add_argument("--response", type=int, help="the most tokens in a response, in place of the workload's")
    parser.add_argument("--tenfold", action="store_true", help="compare our side with itself at ten times the response")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"There is no workload {', '.join(unknown)}. Choose from {', '.join(WORKLOADS)}.")
    if options.side:
        measure(options)
    elif options.tenfold:
        tenfold(options)
    else:
        compare(options)


if __name__ == "__main__":
    main()
