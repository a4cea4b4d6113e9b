import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import xxhash
from lightning import LightningDataModule

from lit_rl.datamodules import layouts
from lit_rl.datamodules.loader import Loader, Position
from lit_rl.datamodules.preparing import naming, prepare
from lit_rl.datamodules.sources import read_source, reusable, tidy
from lit_rl.datamodules.store import Split
from lit_rl.datamodules.templates import check_template
from lit_rl.datamodules.views import Tokenising
from lit_rl.errors import require, require_at_least, require_choice
from lit_rl.rewards.base import Rewards
from lit_rl.rewards.combined import WeightedSum
from lit_rl.runs.ranks import gather
from lit_rl.types import Example


class TextDataModule(LightningDataModule):
    """Prompts, dialogues, scored rows or pairs, for any algorithm. For a new task, override `example`.

    Args:
        train: A file, a folder saved by `datasets`, a hub name (`name`, `name:split` or
            `name:config:split`), a `datasets.Dataset` or a list.
        validation: The same, or a dict of named sources.
        test: The same.
        batch_size: Rows per device.
        max_prompt_length: Longer prompts are cut to this many tokens.
        max_length: The most tokens in a prompt and its outputs together; by default the model's context.
        truncation_side: Where to cut. None drops an overlong row instead.
        add_special_tokens: Whether the tokenizer adds its BOS or EOS to plain prompts; by default it does.
        prompt_template: Frames each plain prompt, with the fields `{prompt}`, `{bos}` and `{eos}`. Rewards
            see the prompt without it, and the trained module keeps it for `generate`.
        columns: Our name for a column → the file's name for it.
        scorer: A reward that scores the rows once, in place of a `reward` column.
        validation_fraction: The share of `train` to hold out when there is no `validation`.
        max_train_rows: Use a seeded random subset of this size.
        max_validation_rows: Likewise, for each validation and test source.
        shuffle: Whether each epoch takes the training rows in a new order.
        seed: Decides that order, the subsets and the held-out rows.
        encoding: Of text files.
        delimiter: Of tables; by default a tab for `.tsv`, and otherwise taken from the header line.
    """

    task_columns: ClassVar[tuple[str, ...]] = ()  # columns that `example` reads, matched in any case
    labels: Mapping[str, str] | None = None  # in a label task: each label, and the reply that stands for it

    def __init__(
        self,
        train: Any = None,
        validation: Any = None,
        test: Any = None,
        *,
        batch_size: int = 8,
        max_prompt_length: int | None = None,
        max_length: int | None = None,
        truncation_side: Literal["left", "right"] | None = "left",
        add_special_tokens: bool | None = None,
        prompt_template: str | None = None,
        columns: dict[str, str] | None = None,
        scorer: Rewards | None = None,
        validation_fraction: float = 0.0,
        max_train_rows: int | None = None,
        max_validation_rows: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        encoding: str = "utf-8",
        delimiter: str | None = None,
    ) -> None:
        super().__init__()
        require_at_least(1, batch_size=batch_size, max_prompt_length=max_prompt_length)
        require_at_least(1, max_train_rows=max_train_rows, max_validation_rows=max_validation_rows)
        require_at_least(2, max_length=max_length)
        require_choice("truncation_side", truncation_side, ("left", "right", None))
        require(0 <= validation_fraction < 1, "validation_fraction must be from 0 to below 1.")
        require(delimiter is None or len(delimiter) == 1, f"delimiter must be one character, not {delimiter!r}.")
        if prompt_template is not None:
            check_template("prompt_template", prompt_template, ("prompt", "bos", "eos"))
        self.sources = {"train": reusable(train), "validation": reusable(validation), "test": reusable(test)}
        self.batch_size, self.shuffle, self.seed = batch_size, shuffle, seed
        self.max_prompt_length, self.max_length = max_prompt_length, max_length
        self.truncation_side, self.columns = truncation_side, dict(columns or {})
        self.add_special_tokens, self.prompt_template = add_special_tokens, prompt_template
        self.scorer, self.validation_fraction = WeightedSum(scorer), validation_fraction
        self.max_rows = {"train": max_train_rows, "validation": max_validation_rows, "test": max_validation_rows}
        self.encoding, self.delimiter = encoding, delimiter
        self.splits: dict[str, dict[str, Split]] = {}
        self._bare_prompts = True
        self._anchor = 0, Position()  # a step, and where the data stood before it
        self._saved: dict[str, Any] = {}

    def example(self, row: Any) -> Example | None:
        """Map one source row to an `Example`, or to None to leave it out. Do not change the row."""
        return layouts.parse_row(row, self._bare_prompts)

    def split_key(self, example: Example) -> str:
        """Examples with the same key stay on the same side when `validation_fraction` holds some out."""
        return repr(example.context if example.context != [""] else example.turns)

    def examples(self, split: str, source: Any) -> Iterator[tuple[str, Example]]:
        """Every example of a source, with the place that it came from."""
        known = (*layouts.COLUMNS, *self.task_columns)
        for origin, row in read_source(source, split, self.encoding, self.delimiter):
            with naming(origin):
                row = tidy(row, self.columns, known)
                if isinstance(row, Mapping) or self.task_columns:
                    missing = [
                        name for name in self.task_columns if not isinstance(row, Mapping) or row.get(name) is None
                    ]
                    require(
                        row is None or not missing,
                        f"There is no `{''.join(missing[:1])}`. {type(self).__name__} needs the columns "
                        f"{', '.join(self.task_columns)}; `columns` maps those names to yours.",
                    )
                example = None if row is None else self.example(row)
            if example is not None:
                yield origin, example

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        if self.trainer.global_step == 0:
            self._anchor = 0, Position()
        gather(self.trainer, lambda: self.prepare_for(self.module, stage))

    @property
    def module(self) -> Any:
        require(self.trainer, "A data module gets its tokenizer from the model. Pass both to the Trainer.")
        return self.trainer and self.trainer.lightning_module

    def prepare_for(self, module: Any, stage: str) -> None:
        """Read, check and tokenise what `module` needs for this stage, before any training."""
        if module.view == "texts":
            module.backbone.reading.max_length = self.max_length or module.backbone.reading.max_length
        else:
            for name in ("add_special_tokens", "prompt_template"):
                if getattr(self, name) is not None:
                    setattr(module.codec, name, getattr(self, name))
        wanted = {"fit": ["train", "validation"], "validate": ["validation"]}.get(stage, ["test"])
        if stage == "validate" and module.view == "scored" and self.sources["train"] is not None:
            wanted.append("train")  # Its scores set the scale of the validation scores.
        self.splits = {split: self._prepare_split(module, split) for split in wanted}
        require(self.splits[wanted[0]], f"There is no data to {stage} on. Give the data module `{wanted[0]}`.")

        summary = next(iter(self.splits[wanted[0]].values())).summary
        if stage == "fit" and summary.kinds and "pairs" not in summary.kinds:
            require(
                summary.score_std > 0,
                f"Every score is {summary.score_mean:g}, so there is nothing to learn. Check the `reward` column.",
            )
        if module.view == "texts":
            kinds = {k: v for parts in self.splits.values() for s in parts.values() for k, v in s.summary.kinds.items()}
            require(
                "pairs" not in kinds or len(kinds) == 1,
                f"The data mixes pairs with scored rows ({'; '.join(kinds.values())}). Use one kind.",
            )
            module.adopt("scores" if "scores" in kinds else next(iter(kinds)))

    def _prepare_split(self, module: Any, split: str) -> dict[str, Split]:
        source, training = self.sources[split], split == "train"
        holds_out = self.validation_fraction > 0 and self.sources["validation"] is None and split != "test"
        source = self.sources["train"] if holds_out else source
        if source is None:
            return {}
        targets = list((self.labels or {}).values())
        tokenising = Tokenising(
            module, training, self.max_prompt_length, self.max_length, self.truncation_side, targets
        )
        self._bare_prompts = tokenising.samples
        scores = module.view in ("scored", "texts") and (training or not tokenising.samples)
        if scores and self.scorer:
            self.scorer.to(self.trainer.strategy.root_device if self.trainer else module.device)

        prepared = {}
        for name, part in source.items() if isinstance(source, Mapping) and not training else [("", source)]:
            examples = self._chosen(split, part, holds_out)
            may_cache = isinstance(part, str | os.PathLike) or hasattr(part, "features")
            prepared[name] = result = prepare(
                examples, tokenising, self.scorer if scores else WeightedSum(None), may_cache
            )
            self._announce(f"{split} {name}".strip(), result)
            if tokenising.samples:
                module.reward.check_columns(result.summary.columns)
        return prepared

    def _chosen(self, split: str, source: Any, holds_out: bool) -> Any:
        """A way to iterate over the split's examples, after any holding out and subset."""
        chosen: np.ndarray | None = None

        def examples() -> Iterator[tuple[str, Example]]:
            rows = self.examples("train" if holds_out else split, source)
            return (row for i, row in enumerate(rows) if chosen is None or chosen[i])

        if holds_out or self.max_rows[split]:
            generator = np.random.default_rng(self.seed)
            keys = [xxhash.xxh3_64_intdigest(ascii(self.split_key(example)).encode()) for _, example in examples()]
            keep = np.ones(len(keys), dtype=bool)
            if holds_out:
                distinct = generator.permutation(np.unique(np.array(keys, dtype=np.uint64)))
                held = distinct[: max(round(len(distinct) * self.validation_fraction), 1)]
                keep = np.isin(np.array(keys, dtype=np.uint64), held) != (split == "train")
            keep[generator.permutation(keep.nonzero()[0])[self.max_rows[split] or len(keys) :]] = False
            chosen = keep
        return examples

    def _announce(self, name: str, split: Split) -> None:
        summary = split.summary
        notes = [f"dropped {n} ({reason}; first at {origin})" for reason, (n, origin) in summary.dropped.items()]
        require(summary.rows, f"The {name} data has no rows to use. {'; '.join(notes).capitalize() or 'It is empty'}.")
        notes += [f"cut {summary.cut} to fit"] * bool(summary.cut)
        if notes and (self.trainer is None or self.trainer.is_global_zero):
            warnings.warn(f"The {name} data: kept {summary.rows} rows; {'; '.join(notes)}.", stacklevel=1)

    def _loaders(self, split: str, **options: Any) -> list[Loader]:
        assert self.trainer is not None
        if self.module.view == "scored" and (train := self.splits.get("train")):
            options["standardise"] = train[""].summary.score_mean, train[""].summary.score_std or 1.0
        ranks = self.trainer.global_rank, self.trainer.world_size
        return [Loader(part, self.batch_size, *ranks, name, **options) for name, part in self.splits[split].items()]

    def train_dataloader(self) -> Any:
        return self._loaders("train", seed=self.seed if self.shuffle else None, position=self._position)[0]

    def val_dataloader(self) -> Any:
        return self._loaders("validation")

    def test_dataloader(self) -> Any:
        return self._loaders("test")

    def _batches_per_epoch(self) -> int:
        assert self.trainer is not None
        limit, batches = self.trainer.limit_train_batches, len(self.train_dataloader())
        return max(min(limit, batches) if isinstance(limit, int) else int(limit * batches), 1)

    def _batch_number(self, row: int) -> int:
        """Counted back from the epoch's end, so that the epoch ends on its last row at any batch size."""
        loader = self.train_dataloader()
        return len(loader) - loader.batches_from(row)

    def _position(self) -> Position:
        assert self.trainer is not None
        step, (epoch, row) = self._anchor
        taken, size = self.trainer.global_step - step, self.train_dataloader().global_size
        epochs, batch = divmod(self._batch_number(row) + taken, self._batches_per_epoch())
        return Position(epoch + epochs, batch * size) if epochs else Position(epoch, row + taken * size)

    def state_dict(self) -> dict[str, Any]:
        if "train" not in self.splits:
            return {}
        loader = self.train_dataloader()
        order = f"{loader.split.digest}:{loader.seed}"
        return {"position": list(self._position()), "global_batch": loader.global_size, "data": order}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def resume_from(self, step: int) -> tuple[int, int]:
        """Go on from the loaded position at `step`. Returns the epoch and the batch within it."""
        saved, self._saved, now = self._saved, {}, self.state_dict()
        epoch, row = saved.get("position", (0, 0))
        if saved.get("data") != now["data"]:
            warnings.warn(
                f"The training data or its order has changed since the checkpoint. Going on from row {row}.",
                stacklevel=1,
            )
        if saved and saved["global_batch"] != now["global_batch"]:
            warnings.warn(
                f"The global batch has changed from {saved['global_batch']} to {now['global_batch']} rows. Going on "
                f"from row {row}, but the run will differ from an uninterrupted one.",
                stacklevel=1,
            )
        if self._batch_number(row) >= self._batches_per_epoch():
            epoch, row = epoch + 1, 0
        self._anchor = step, Position(epoch, row)
        return epoch, self._batch_number(row)
