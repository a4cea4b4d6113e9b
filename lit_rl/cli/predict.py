"""`lit-rl predict`: responses to a file or to typed prompts, each with its reward."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import compress
from statistics import fmean
from typing import TYPE_CHECKING, Any

from lightning.pytorch.cli import LightningArgumentParser

from lit_rl.cli.output import DELIMITERS, write_output
from lit_rl.cli.responding import Responding, passes, respond
from lit_rl.cli.training_rows import episode_columns, is_cut_off, pairs, with_new_reply
from lit_rl.datamodules.reading.media import image_columns
from lit_rl.datamodules.reading.sources import read_source
from lit_rl.datamodules.serving.cut_off import CUT_OFF
from lit_rl.errors import require, require_at_least
from lit_rl.terminal import as_text, response_of, show, show_table
from lit_rl.training.metrics import deciding_reward, pass_at_k
from lit_rl.types import Sample

if TYPE_CHECKING:
    from lit_rl.cli.image_files import ImageFiles

SHOWN_WITH_OUTPUT = 5  # prompts to print when everything goes to a file


class Predict(Responding):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--output", help="A .jsonl, .csv or .tsv file for the input's rows and their responses.")
        parser.add_argument("--best", action="store_true", help="Keep only each prompt's best, as data for SFT.")
        parser.add_argument(
            "--min_reward",
            type=float | None,
            help="Leave out candidates that score less, and write the others as data for SFT.",
        )
        parser.add_argument(
            "--pairs",
            action="store_true",
            help="Write each prompt's best and worst candidate as `chosen` and `rejected`, for DPO or a reward model.",
        )
        parser.add_argument("--margin", type=float, default=0.0, help="A pair's rewards must differ by more than this.")

    def before_instantiate_classes(self) -> None:
        super().before_instantiate_classes()
        config = self.config
        require_at_least(0, margin=config["margin"])
        require(config["pairs"] or not config["margin"], "--margin is a setting of --pairs. Add that, or remove it.")
        require(
            not config["pairs"] or (config["candidates"] > 1 and config["output"] and not config["best"]),
            "--pairs needs --output and --candidates of 2 or more, and cannot be combined with --best.",
        )

    def run(self) -> None:
        config, module, data = self.config, self.model, self.datamodule
        self.prepare(module, data)
        chooses = module.view == "texts" or data.findings.labels
        require(not (chooses and config["pairs"]), "--pairs needs responses, and this model only scores or labels.")
        require(
            not data.findings.labels or module.view == "texts" or config["min_reward"] is None,
            "--min_reward needs rewards, and this model only labels.",
        )
        every = respond(self.trainer, module, data)
        if not self.trainer.is_global_zero:
            return
        samples, groups = [sample for group in every for sample in group], self._chosen(every)
        if output := self.output:
            table = output.suffix.lower() in DELIMITERS
            rows = list(pairs(groups, config["margin"], table) if config["pairs"] else self._output_rows(groups, table))
            write_output(output, self._files.written(rows) if self._files else rows)
        _show(groups, SHOWN_WITH_OUTPUT if config["output"] else len(groups))
        chosen = {id(sample) for group in groups for sample in group}
        is_chosen = [id(sample) in chosen for sample in samples]
        if module.view != "texts" and (ranks := module.reward.ranking):
            show(f"{', '.join(ranks)} only ranks within a group, so it counts in neither the mean nor pass@k.")
            samples = module.reward.without_ranks(samples)
        if scores := [sample["reward"] for sample in compress(samples, is_chosen) if sample.get("reward") is not None]:
            show(f"Mean reward: {fmean(scores):.3f} over {len(scores)} responses")
        if config["candidates"] > 1 and not chooses and config["min_reward"] is None:
            headline = deciding_reward(module.reward, module.pass_by, samples)
            chances = {name: x for name, x in pass_at_k(samples, headline).items() if ("/" in name) != bool(headline)}
            show(", ".join(f"{name}: {chance:.3f}" for name, chance in chances.items()))
        if (least := config["min_reward"]) is not None:
            passed = sum(len(self._passing(group)) for group in every)
            show(f"{passed} of {len(samples)} candidates reach {least:g}, for {len(groups)} of {len(every)} prompts")
        if config["output"]:
            show(f"Wrote {len(rows)} rows to {config['output']}")

    @cached_property
    def _files(self) -> "ImageFiles | None":
        if not (self.output and self.model.network.processing):
            return None
        from lit_rl.cli.image_files import ImageFiles

        return ImageFiles(self.output, self.datamodule.images, image_columns(self.datamodule.columns))

    def _chosen(self, groups: list[list[Sample]]) -> list[list[Sample]]:
        if self.config["min_reward"] is not None:
            kept = [(group, self._passing(group)) for group in groups]
            if self.config["pairs"]:  # The rejected reply may score less.
                kept = [(group, own and [*own, min(_scored(group), key=_rank)]) for group, own in kept]
            groups = [own for _, own in kept if own]
        return [[max(group, key=_rank)] for group in groups] if self.config["best"] else groups

    def _passing(self, group: list[Sample]) -> list[Sample]:
        parts = {} if self.model.view == "texts" else self.model.reward.parts
        return list(compress(group, passes(group, parts, self.config["min_reward"])))

    def _output_rows(self, groups: list[list[Sample]], table: bool) -> Iterator[dict[str, Any]]:
        data, files = self.datamodule, self._files
        by_origin = {group[0]["origin"]: group for group in groups}
        source, split = data.predict_source()
        for origin, row in read_source(source, split, data.encoding, data.delimiter, files.columns if files else ()):
            row = dict(row) if isinstance(row, Mapping) else {"prompt": row}
            row = files.read(row, origin) if files and origin in by_origin else row
            for sample in by_origin.get(origin, ()):
                names = ["prediction", "probabilities"] if "prediction" in sample else ["response", "reward", "rewards"]
                names += [name for name in ("turns", "figures", "failure") if name in sample]
                added = {name: sample[name] for name in (["reward"] if self.model.view == "texts" else names)}
                result = dict(row)
                if self.choosing_flags and "response" in added:
                    result = with_new_reply(row, sample, data.columns, table)
                elif "turns" in sample:
                    added |= episode_columns(sample)
                if not self.choosing_flags and is_cut_off(sample):
                    added[CUT_OFF] = True
                for key, value in added.items():
                    while key in result:  # The input's own column stays as it is.
                        key = f"new_{key}"
                    result[key] = value
                yield files.without_unseen(result) if files and "sequences" in sample else result


def _scored(group: list[Sample]) -> list[Sample]:
    return [sample for sample in group if sample["reward"] is not None]


def _rank(sample: Sample) -> tuple[bool, float, int]:
    """Between equal totals, one that rests on more verdicts is the better."""
    verdicts = sum(score is not None for score in sample.get("rewards", {}).values())
    return sample.get("reward") is not None, sample.get("reward") or 0.0, verdicts


def _show(groups: list[list[Sample]], limit: int) -> None:
    def rewards(samples: list[Sample]) -> list[float]:
        return [sample["reward"] for sample in samples if sample.get("reward") is not None]

    for group in groups[:limit]:
        rows = [[response_of(sample), sample.get("reward")] for sample in group]
        rows += [["Mean", fmean(rewards(group))]] if len(rewards(group)) > 1 else []
        width = 2 if rewards(group) else 1
        show(as_text(group[0]["prompt"]))
        show_table("", ["Response", "Reward"][:width], [row[:width] for row in rows])


def run(command: str, args: list[str]) -> None:
    Predict(command, args)
