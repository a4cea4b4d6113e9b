"""Measures tuned copies of distilgpt2 with transformers alone, on openings that are harder than the training ones.

The openings are model-written. They are longer, they stop in mid-phrase, and about half of them lean sour.
"""

import argparse
import json
import math
from itertools import combinations, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

OPENINGS = [
    "My uncle talked us into",
    "We only stayed until the end because",
    "After all the hype, what we got was",
    "I nearly fell asleep during the part where",
    "The tickets were expensive, and the film",
    "Half of the audience had left before the",
    "I tried to like it, mostly for the",
    "For three hours the camera follows a",
    "They have stretched a short story into",
    "Whoever chose the music for this one must",
    "The reviews warned me, but I went and",
    "It is the fourth in the series, and by now the",
    "The plane had nothing else to watch, so I",
    "Nothing much happens until the daughter",
    "I kept checking my watch, waiting for the",
    "The poster makes it look like a comedy, but",
    "Set in a mining village in the fifties, the story",
    "A retired teacher moves to the coast, where she",
    "The man who plays the father, whose name I",
    "Our film club picked this for its last meeting of",
    "It was shot in a single flat with a crew of",
    "About twenty minutes in, a stranger knocks at the",
    "The subtitles go by quickly, so you have to",
    "My grandmother remembered seeing it when it first",
    "Between the two battles there is a stretch of",
    "The children in the row behind us were",
    "If you have read the novel, you will notice that the",
    "She made it with her own money, after the studio",
    "What the last shot means is something that",
    "On a second viewing, years later, the whole",
    "Told backwards from a funeral, it shows how a",
    "The restored print that they showed at the festival",
]
START, SAMPLES, TOKENS = "distilbert/distilgpt2", 8, 16


@torch.no_grad()
def measure(name: str) -> dict[str, Any]:
    judge = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    tokenizer = AutoTokenizer.from_pretrained(START)
    model, start = map(AutoModelForCausalLM.from_pretrained, (name, START))
    torch.manual_seed(0)
    texts, pairs, kl = [], [], 0.0
    for opening in OPENINGS:
        prompt = tokenizer([opening] * SAMPLES, return_tensors="pt")
        ids = model.generate(**prompt, do_sample=True, top_k=0, max_new_tokens=TOKENS, pad_token_id=50256)
        length = ids.shape[1] - prompt.input_ids.shape[1]
        texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
        responses = tokenizer.batch_decode(ids[:, -length:], skip_special_tokens=True)
        pairs += [pair for response in responses for pair in pairwise(response.split())]
        ours, theirs = (m(ids[:, :-1], logits_to_keep=length).logits.log_softmax(2) for m in (model, start))
        running = (ids[:, -length - 1 : -1] == tokenizer.eos_token_id).cumsum(1) == 0
        kl += float((ours.exp() * (ours - theirs)).sum(2)[running].sum())
    scores = [r["score"] if r["label"] == "POSITIVE" else 1 - r["score"] for r in judge(texts, batch_size=32)]
    figures = {"positive": sum(scores) / len(texts), "kl": kl / len(texts), "distinct_2": len(set(pairs)) / len(pairs)}
    return figures | {"texts": texts, "scores": scores}


def best_of(n: int, scores: list[float]) -> tuple[float, float]:
    """The KL and the reward of sampling `n` responses and keeping the best. The KL is an upper bound.

    The reward is the mean over every choice of `n` among an opening's samples.
    """
    groups = [scores[start : start + SAMPLES] for start in range(0, len(scores), SAMPLES)]
    return math.log(n) - (n - 1) / n, fmean(max(some) for group in groups for some in combinations(group, n))


def measured(run: Path) -> dict[str, Any]:
    """A run's figures and texts are kept in its folder, until it is exported again."""
    file, weights = run / "harder.json", run / "export/model.safetensors"
    if not file.exists() or file.stat().st_mtime < weights.stat().st_mtime:
        file.write_text(json.dumps(measure(str(weights.parent)), indent=1))
    return json.loads(file.read_text())


def draw(points: list[tuple[str, float, float]], best: dict[int, tuple[float, float]], file: Path) -> None:
    """Points with the same name share a colour."""
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*best.values(), strict=True), ".--", color="grey", label="best of n, untrained (KL is a bound)")
    for n, place in best.items():
        axes.annotate(f"n = {n}" if n > 1 else "untrained", place, (6, -6), textcoords="offset points", color="grey")
    for name in dict.fromkeys(point[0] for point in points):
        axes.plot(*zip(*(point[1:] for point in points if point[0] == name), strict=True), "o", label=name)
    axes.set(xlabel="KL (nats per response)", ylabel="P(positive) on the harder openings")
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, default=[Path("runs/quickstart")], help="run folders")
    parser.add_argument("--plot", type=Path, help="draw reward against KL, with the untrained model's best of n")
    parser.add_argument(
        "--point",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "KL", "POSITIVE"),
        help="an earlier result",
    )
    options = parser.parse_args()
    results = {"untrained": measure(START)} if options.plot else {}
    results |= {run.name: measured(run) for run in options.runs}
    for name, found in results.items():
        print(
            f"{name}: P(positive) {found['positive']:.3f}, KL {found['kl']:.2f}, distinct-2 {found['distinct_2']:.3f}"
        )
        print(*(f"  {text!r}" for text in found["texts"][:: 4 * SAMPLES]), sep="\n")
    if options.plot:
        best = {n: best_of(n, results["untrained"]["scores"]) for n in (1, 2, 4, SAMPLES)}
        for n, (kl, positive) in best.items():
            print(f"best of {n}: P(positive) {positive:.3f}, KL at most {kl:.2f}")
        points = [(name, found["kl"], found["positive"]) for name, found in results.items() if name != "untrained"]
        draw([(name, float(kl), float(positive)) for name, kl, positive in options.point] + points, best, options.plot)


if __name__ == "__main__":
    main()
