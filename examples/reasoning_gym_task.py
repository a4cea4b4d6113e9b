"""GRPO on a reasoning-gym task, scored strictly: who, in a few short statements, does what?

It needs `pip install reasoning-gym`. docs/recipes/reasoning.md has the results.
"""

import re
from argparse import ArgumentParser
from collections import Counter

import lightning as L
import reasoning_gym

from lit_rl import GRPO, Sampling
from lit_rl.callbacks import MetricsLogger, SafeCheckpoint, SampleLogger, StepProgressBar
from lit_rl.datamodules import TextDataModule


def problems(count, seed):
    """Problem i is made from the seed `seed + i`. The reply is begun for the model, which then mostly gives a name."""
    sizes = {"min_num_statements": 3, "max_num_statements": 4}
    for entry in reasoning_gym.create_dataset("needle_haystack", size=count, seed=seed, **sizes):
        turns = {"system": "Reply with a name.", "user": entry["question"], "assistant": "Name:"}
        statements = entry["question"].partition("\n")[0].split(". ")[:-1]
        yield {
            "prompt": [{"role": role, "content": text} for role, text in turns.items()],
            "answer": entry["answer"],
            "names": [statement.split()[0] for statement in statements],
        }


def correct(completions, answer, names):
    """Only the exact name scores. The other two figures tell a better choice from a better format."""
    for (message,), right, candidates in zip(completions, answer, names, strict=True):
        reply = message["content"].strip()
        mentioned = re.search("|".join(map(re.escape, sorted(candidates, key=len, reverse=True))), reply)
        yield {
            "score": reply == right,
            "well_formed": reply in candidates,
            "lenient": mentioned is not None and mentioned[0] == right,
        }


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--dynamic_sampling", type=int, default=0, help="the most further tries in a step")
    parser.add_argument("--steps", type=int, default=16, help="0 scores the untrained model; more steps resume the run")
    parser.add_argument("--unseen", type=int, default=200, help="problems to score at the end")
    given = parser.parse_args()

    L.seed_everything(0)
    model = GRPO(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        correct,
        sampling=Sampling(max_new_tokens=8, stop="\n"),
        eval_samples=8,
        dynamic_sampling=given.dynamic_sampling,
        kl_coef=0,
        lr=4e-5,
        warmup_steps=3,
    )
    trainer = L.Trainer(
        default_root_dir=f"runs/needle_{given.dynamic_sampling}",
        max_steps=given.steps,
        precision="bf16-mixed",
        gradient_clip_val=1.0,
        callbacks=[MetricsLogger(), SampleLogger(show=0), SafeCheckpoint(), StepProgressBar()],
        logger=False,
    )
    if given.steps:
        trainer.fit(model, TextDataModule(problems(4000, seed=0), batch_size=8), ckpt_path="last")
    if unseen := list(problems(given.unseen, seed=1_000_000)):
        answers = Counter(row["answer"] for row in unseen)
        places = Counter(row["names"].index(row["answer"]) for row in unseen)
        print(f"Always the commonest answer: {max(answers.values()) / len(unseen):.3f}")
        print(f"Always the name in the commonest place: {max(places.values()) / len(unseen):.3f}")
        trainer.validate(model, TextDataModule(validation=unseen, batch_size=16))


if __name__ == "__main__":
    main()
