"""Times two ways of sampling the same number of tokens, in turn, and prints how their times compare."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any

import ours
import torch
import workloads
from speed import now
from workloads import DEVICE, WORKLOADS, Workload

import lit_rl
from lit_rl import Sampling
from lit_rl.models.allocator import keep_freed_memory

TURNS, TURN, OBSERVATION = 4, 16, 4  # turns, the tokens of each, and the tokens between two
Ways = dict[str, Callable[[], Any]]


def roller(work: Workload, source: tuple[Any, Any], length: int, **settings: Any) -> tuple[Any, Callable[[], Any]]:
    """A module without a reference, and a function that collects a rollout of the workload's prompts with it."""
    model, tokenizer = source
    settings |= {"sampling": Sampling(length, length), "group_size": work.group, "kl_coef": 0}
    module = lit_rl.GRPO(model, workloads.reward, tokenizer=tokenizer, **settings).to(DEVICE)
    prompts = [row["prompt"] for row in workloads.rows(work, None, tokenizer)[: work.rows]]
    return module, lambda: module.rollout(prompts)


def tail(work: Workload, source: tuple[Any, Any]) -> Ways:
    """The workload's lengths, and as many tokens divided equally."""
    total, count = sum(work.lengths), len(work.lengths)
    ways = {}
    for name, lengths in (("ragged", work.lengths), ("equal", [(total + i) // count for i in range(count)])):
        module, ways[name] = roller(work, source, max(lengths))
        ours.end_at(lengths, module, work.slots)
    return ways


def turns(work: Workload, source: tuple[Any, Any]) -> Ways:
    """Episodes, and one response that is as long as a whole episode with its observations."""

    class Echo:
        def step(self, reply: str) -> lit_rl.Observation:
            return lit_rl.Observation(" the" * OBSERVATION)

    whole = TURNS * TURN + (TURNS - 1) * OBSERVATION
    episodes = roller(work, source, TURN, environment=Echo, max_turns=TURNS)[1]
    return {f"{TURNS} turns": episodes, "one response": roller(work, source, whole)[1]}


def graphs(work: Workload, source: tuple[Any, Any]) -> Ways:
    """Without CUDA graphs, and with them."""
    ways = {}
    for name, on in (("without graphs", False), ("with graphs", True)):
        module, ways[name] = roller(work, source, work.response)
        module.source.built_in.cuda_graphs = on
    return ways


COMPARISONS = {"tail": (tail, "tail"), "turns": (turns, "reasoning"), "graphs": (graphs, "1b")}


def compare(name: str, ways: Ways, rounds: int) -> None:
    """The first round warms up, and is not timed."""
    times: dict[str, list[float]] = {way: [] for way in ways}
    actions = {}
    for _ in range(rounds + 1):
        for way, run in ways.items():
            start = now()
            actions[way] = run().actions
            times[way].append(now() - start)
    first, second = (median(seconds[1:]) for seconds in times.values())
    figures = [f"{way} {median(seconds[1:]):.2f} s ({actions[way]} tokens)" for way, seconds in times.items()]
    print(f"{name}: {', '.join(figures)}. The ratio is {first / second:.2f}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparisons", nargs="+", choices=list(COMPARISONS))
    parser.add_argument("--rounds", type=int, default=3, help="how often the two ways alternate")
    parser.add_argument("--model", choices=list(WORKLOADS), help="use this workload's model")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="bf16 is autocast, for a GPU")
    parser.add_argument("--from-config", action="store_true", help="use random weights, and download nothing")
    options = parser.parse_args()
    keep_freed_memory(True)  # as in training
    for name in options.comparisons:
        ways, usual = COMPARISONS[name]
        work = replace(WORKLOADS[usual], model=WORKLOADS[options.model or usual].model)
        source = workloads.load(work, options.from_config)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=options.precision == "bf16", cache_enabled=False):
            compare(name, ways(work, source), options.rounds)


if __name__ == "__main__":
    main()
