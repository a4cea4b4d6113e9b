"""What `predict` and `compare` share: which rows to respond to, how to sample, and which candidates pass."""

import math
from itertools import groupby
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities import rank_zero_warn

from lit_rl.algorithms import GenerativeAlgorithm
from lit_rl.algorithms.base import Algorithm
from lit_rl.cli.app import App
from lit_rl.cli.output import check_output
from lit_rl.datamodules import TextDataModule
from lit_rl.errors import require, require_at_least
from lit_rl.rewards.base import Reward
from lit_rl.rollouts.refusals import check_agent_worked
from lit_rl.training.metrics import PASS_MARK
from lit_rl.types import Sample


class Responding(App):
    """A subclass adds `--output` and `--min_reward`, each with its own meaning."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--prompts", nargs="+", help="Prompts, typed here.")
        parser.add_argument("--images", nargs="+", help="Image files, which are shown with each of --prompts.")
        parser.add_argument("--input", help="A file of rows. By default the data's test or validation rows.")
        parser.add_argument("--candidates", type=int, default=1, help="Responses per prompt.")
        parser.add_argument(
            "--sampling",
            type=dict[str, Any],
            default={},
            help="Changes to eval_sampling: --sampling.num_beams 5.",
        )

    def before_instantiate_classes(self) -> None:
        super().before_instantiate_classes()
        config = self.config
        require_at_least(1, candidates=config["candidates"])
        require(not math.isnan(config["min_reward"] or 0), "--min_reward must be a number.")
        require(not (config["prompts"] and config["input"]), "Give --prompts or --input, but not both.")
        require(
            config["prompts"] or not config["images"], "--images goes with --prompts. A file has an `images` column."
        )
        if output := self.output:
            same = config["input"] and output.resolve() == Path(config["input"]).expanduser().resolve()
            require(not same and not output.is_dir(), f"--output {output} must name a new file.")
            check_output(output)

    @property
    def output(self) -> Path | None:
        return self.home / Path(self.config["output"]).expanduser() if self.config["output"] else None

    @property
    def choosing_flags(self) -> list[str]:
        """Those that were given of the flags that choose among candidates."""
        chosen = [f"--{flag}" for flag in ("best", "pairs") if self.config.get(flag)]
        return chosen + ["--min_reward"] * (self.config["min_reward"] is not None)

    def prepare(self, module: Algorithm, data: TextDataModule) -> None:
        """Read the rows, and refuse what cannot work before anything is sampled."""
        if given := self.config["prompts"] or self.config["input"]:
            images = self.config["images"]
            data.sources["predict"] = [{"prompt": text, "images": images} for text in given] if images else given
        require(
            data.predict_source()[0] is not None, f"There is nothing to {self.command} on. Give --prompts or --input."
        )
        data.prepare_for(module, "predict")
        module.adopt(data.findings, "predict")
        if isinstance(module, GenerativeAlgorithm):
            self._set_sampling(module, list(data.splits["predict"][""].summary.columns))

    def _set_sampling(self, module: GenerativeAlgorithm, columns: list[str]) -> None:
        count = module.eval_samples = self.config["candidates"]
        sampling = module.eval_sampling = module.eval_sampling.changed(**self.config["sampling"])
        require(
            count == 1 or sampling.temperature > 0 or sampling.num_beams > 1,
            "At temperature 0 every candidate would be the same. Set --sampling.temperature or --sampling.num_beams.",
        )
        for name, column in module.reward.missing_columns(columns):
            lack, part = f"The reward {name} needs `{column}`, which these rows lack", module.reward.parts.get(name)
            require(
                not (part and part.weight and self.choosing_flags),
                f"{lack}, so the candidates cannot be judged. Add that column, or give another --model.reward.",
            )
            rank_zero_warn(f"{lack}, so it is left out.")
            module.reward.parts.pop(name, None)
        scores = module.reward or module.source.rules.author
        for flag in self.choosing_flags:
            require(scores, f"{flag} needs a reward to choose by. Give --model.reward.")


def respond(trainer: Trainer, module: Algorithm, data: TextDataModule) -> list[list[Sample]]:
    """Each row's candidates. Every rank gets those of all."""
    batches = trainer.predict(module, datamodule=data, return_predictions=True)
    samples = [sample for batch in batches or () for sample in batch]
    check_agent_worked(samples)
    return [list(group) for _, group in groupby(samples, lambda sample: sample["origin"])]


def passes(group: list[Sample], parts: dict[str, Reward], mark: float) -> list[bool | None]:
    """Whether each candidate's total reaches the mark, which a sum may miss by rounding.

    It is None for one that has no total, or in whose total the group's mean stands in for a weighted part.
    """
    weighted = [name for name, part in parts.items() if part.weight]
    given = [name for name in weighted if any(sample["rewards"][name] is not None for sample in group)]
    return [
        None
        if sample["reward"] is None or any(sample["rewards"][name] is None for name in given)
        else sample["reward"] >= mark - (1 - PASS_MARK) * abs(mark)
        for sample in group
    ]
