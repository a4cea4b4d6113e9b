import copy
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from lit_rl.algorithms.base import Algorithm
from lit_rl.datamodules.reading import layouts
from lit_rl.datamodules.reading.media import Images, image_columns, within_memory
from lit_rl.datamodules.reading.sources import is_on_disk, read_source, reusable, tidy
from lit_rl.datamodules.serving.content import content_of
from lit_rl.datamodules.serving.mixing import Mixture, from_source, sources_to_mix
from lit_rl.datamodules.serving.preparing import Examples, announce, choose, prepare
from lit_rl.datamodules.serving.server import Serving
from lit_rl.datamodules.serving.store import Split, Summary
from lit_rl.datamodules.serving.streams import Stream, is_stream
from lit_rl.datamodules.serving.views import Tokenising
from lit_rl.errors import UsageError, naming, require, require_at_least, require_choice
from lit_rl.misnamed import refuse_unknown
from lit_rl.rewards.base import Rewards
from lit_rl.rewards.combined import WeightedSum
from lit_rl.text.framing import BARE, Framing, check_template
from lit_rl.text.media import MAX_PIXELS, NEEDS_CHAT
from lit_rl.text.turns import ThinkingIsOff
from lit_rl.training.needs import Findings, Needs, PolicyNeeds, ScorerNeeds
from lit_rl.types import Example

_PROMPTS = ("prompt", "messages", "dialogue", "conversations", "chosen", "instruction")  # columns that hold a prompt


class TextDataModule(Serving):
    """Prompts, dialogues, scored rows or pairs, for any algorithm. For a new task, override `example`.

    Args:
        train: A file, a glob, a folder, a list of those, a hub name (`name`, `name:split` or
            `name:config:split`), a data set, a stream, a pandas table or a list of rows.
            A dict of named sources is mixed.
        validation: The same. Named sources are each evaluated by themselves.
        test: The same.
        weights: Each named training source's share of the rows. By default every row is used once in an epoch.
        predict: One source to respond to. By default `test`, or else the validation rows.
        batch_size: Rows per device.
        max_prompt_length: Longer prompts are cut to this many tokens.
        max_length: The most tokens in a prompt and its outputs together; by default the model's context.
        truncation_side: Where to cut. None drops an overlong row instead.
        add_special_tokens: Whether the tokenizer adds its BOS or EOS to plain prompts; by default it does.
        prompt_template: Frames each plain prompt, with the fields `{prompt}`, `{bos}` and `{eos}`. Rewards
            see the prompt without it, and the trained module keeps it for `generate`.
        as_chat: Turn plain rows into user and assistant messages, as a chat model expects. The trained module
            does the same in `generate`. This and the two settings beside it are by default as the model was trained.
            If all the training rows are chats, it is by default on.
        system_prompt: Opens every chat that has no system message. It implies `as_chat`.
        columns: Our name for a column → the file's name for it.
        scorer: A reward that scores the rows once, in place of a `reward` column.
        validation_fraction: The share of `train` to hold out, unless `validation` is a single source.
        max_train_rows: Use a seeded random subset of this size, of each source. Of a stream, use its first rows.
        max_validation_rows: Likewise, for each validation and test source.
        shuffle: Whether each epoch takes the training rows in a new order.
        seed: Decides that order, the subsets and the held-out rows.
        max_image_pixels: An image with more pixels than this is refused.
        fetch_images: Whether to download images that are given as web addresses.
        encoding: Of text files.
        delimiter: Of tables; by default a tab for `.tsv`, and otherwise taken from the header line.
    """

    task_columns: ClassVar[tuple[str, ...]] = ()  # columns that `example` needs, matched in any case
    optional_columns: ClassVar[tuple[str, ...]] = ()  # those that it can do without
    appends_stop = True  # whether the last output ends with the stop token
    labels: Mapping[str, str] | None = None  # in a label task: each label, and the reply that stands for it
    logit_mask: torch.Tensor | None = None  # which token may follow which, for ILQL
    task_reward: Rewards | None = None  # for a module that has no reward of its own

    def __init__(
        self,
        train: Any = None,
        validation: Any = None,
        test: Any = None,
        *,
        weights: dict[str, float] | None = None,
        predict: Any = None,
        batch_size: int = 8,
        max_prompt_length: int | None = None,
        max_length: int | None = None,
        truncation_side: Literal["left", "right"] | None = "left",
        add_special_tokens: bool | None = None,
        prompt_template: str | None = None,
        as_chat: bool | None = None,
        system_prompt: str | None = None,
        columns: dict[str, str] | None = None,
        scorer: Rewards | None = None,
        validation_fraction: float = 0.0,
        max_train_rows: int | None = None,
        max_validation_rows: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        max_image_pixels: int = MAX_PIXELS,
        fetch_images: bool = False,
        encoding: str = "utf-8",
        delimiter: str | None = None,
        **unknown: Any,
    ) -> None:
        refuse_unknown(type(self), unknown)
        super().__init__(batch_size, shuffle, seed)
        require_at_least(
            1, batch_size=batch_size, max_prompt_length=max_prompt_length, max_image_pixels=max_image_pixels
        )
        require_at_least(1, max_train_rows=max_train_rows, max_validation_rows=max_validation_rows)
        require_at_least(2, max_length=max_length)
        require_choice("truncation_side", truncation_side, ("left", "right", None))
        require(0 <= validation_fraction < 1, "validation_fraction must be from 0 to below 1.")
        require(delimiter is None or len(delimiter) == 1, f"delimiter must be one character, not {delimiter!r}.")
        if prompt_template is not None:
            require(not as_chat and system_prompt is None, "A chat takes no prompt_template. Remove it.")
            check_template("prompt_template", prompt_template, ("prompt", "bos", "eos"))
        self.sources = {"train": reusable(train), "validation": reusable(validation), "test": reusable(test)}
        self.sources["predict"] = reusable(predict)
        self.as_chat, self.system_prompt = system_prompt is not None or as_chat, system_prompt
        self.max_prompt_length, self.max_length = max_prompt_length, max_length
        self.truncation_side, self.columns = truncation_side, dict(columns or {})
        self.weights = weights
        self._mixed()  # Bad weights are refused at once.
        self.add_special_tokens, self.prompt_template = add_special_tokens, prompt_template
        self.scorer, self.validation_fraction = WeightedSum(scorer), validation_fraction
        self.max_rows = {"train": max_train_rows, "validation": max_validation_rows, "test": max_validation_rows}
        self.encoding, self.delimiter = encoding, delimiter
        self.images = Images(max_image_pixels, fetch_images)
        self._bare_prompts, self._needs_prompts = True, True
        self._framing = self._overridden(Framing())
        self._joins_turns = False  # whether a reply's tokens follow its prompt's directly
        self._instructions_are_chats = False
        self._forms: set[str] = set()  # of the prompts read so far: "chat", "instruction", "plain", "images"

    def example(self, row: Any) -> Example | None:
        """Map one source row to an `Example`, or to None to leave it out. Do not change the row."""
        if not self._needs_prompts and isinstance(row, Mapping) and all(row.get(n) is None for n in _PROMPTS):
            row = {**row, "prompt": ""}
        return layouts.parse_row(row, self._bare_prompts)

    def split_key(self, example: Example) -> str:
        """Examples with the same key stay on the same side when `validation_fraction` holds some out."""
        if not self._needs_prompts:  # An environment makes its task from the columns too.
            return content_of((example.context, example.columns))
        return repr(example.context if example.context != [""] else example.turns)

    def examples(self, split: str, source: Any) -> Iterator[tuple[str, Example]]:
        """Every example of a source, with the place that it came from."""
        known = (*layouts.COLUMNS, *self.task_columns, *self.optional_columns)
        sources_differ = isinstance(self.sources.get(split), Mapping) or bool(self._mixed())
        for origin, row in read_source(source, split, self.encoding, self.delimiter, image_columns(self.columns)):
            with naming(origin):
                row = tidy(row, self.columns, known, sources_differ)
                example = None if row is None else self.images.example_of(row, origin, self._example_of)
                if example is None:
                    continue
                example = self._framed(row, example)
            yield origin, example

    def _framed(self, row: Any, example: Example) -> Example:
        is_document = example.context == [""] and example.reply is not None
        if example.pictures:
            require(self.as_chat is not False and self.prompt_template is None, NEEDS_CHAT)
            self._forms.add("images")
        if self._framing.makes_chats:
            return example if is_document and not self.as_chat else self._framing.apply(example)
        is_instruction = layouts.is_alpaca(row, example)
        if is_instruction and self._instructions_are_chats:
            example = example.as_chat()
        elif is_instruction and self._joins_turns:
            example = layouts.separated(example, self._framing.prompt_template == BARE)
        if not is_document:
            self._forms.add("chat" if example.is_chat else "instruction" if is_instruction else "plain")
        return example

    def _example_of(self, row: Any) -> Example | None:
        if isinstance(row, str) and self.view is None:
            return Example([row])  # A typed prompt is already what the model should read.
        if isinstance(row, str) and len(self.task_columns) == 1:
            row = {self.task_columns[0]: row}
        for name in self.task_columns:
            require(
                isinstance(row, Mapping) and row.get(name) is not None,
                f"There is no `{name}`. {type(self).__name__} needs the columns {', '.join(self.task_columns)}; "
                "`columns` maps those names to yours.",
            )
        return self.example(row)

    def predict_source(self) -> tuple[Any, str]:
        """Where `predict` takes its rows from, and the name of that split."""
        for name in ("predict", "test", "validation"):
            if (source := self.sources[name]) is not None:
                return (next(iter(source.values())) if isinstance(source, Mapping) else source), name
        return (next(iter(self._training_sources().values())) if self.validation_fraction else None), "train"

    def prepare_for(self, module: Algorithm, stage: str) -> None:
        """Read, check and tokenise what `module` needs for this stage, before any training."""
        stage = getattr(stage, "value", stage)  # Lightning passes an enum, whose name would show in messages.
        needs = self._with_own_settings(module.needs())
        wanted = {"fit": ["train", "validation"], "validate": ["validation"]}.get(stage, [stage])
        self.view = None if stage == "predict" else needs.view
        if stage in ("validate", "test") and needs.view == "scored" and self.sources["train"] is not None:
            wanted.append("train")  # Its scores set the scale of the others.
        device = self.trainer.strategy.root_device if self.trainer else module.device
        needs = self._prepare_splits(needs, wanted, device)
        require(self.splits[wanted[0]], f"There is no data to {stage} on. Give the data module `{wanted[0]}`.")

        if isinstance(needs, PolicyNeeds) and stage != "predict":
            self._check_columns(needs)
        first = next(iter(self.splits[wanted[0]].values()))
        summary = first.summary
        if stage == "fit" and summary.kinds and "pairs" not in summary.kinds and self.view != "labelled":
            require(
                summary.score_std > 0 or first.streamed,  # A stream's later scores may differ.
                f"Every score is {summary.score_mean:g}, so there is nothing to learn. Check the `reward` column.",
            )
        kind = None
        if self.view == "texts":
            kinds = {k: v for parts in self.splits.values() for s in parts.values() for k, v in s.summary.kinds.items()}
            require(
                "pairs" not in kinds or len(kinds) == 1,
                f"The data mixes pairs with scored rows ({'; '.join(kinds.values())}). Use one kind.",
            )
            kind = "scores" if "scores" in kinds else next(iter(kinds))
        mean = summary.score_mean if summary.kinds else None
        every = Summary.of([part.summary for parts in self.splits.values() for part in parts.values()])
        self.findings = Findings(
            framing=self._framing,
            max_length=self.max_length,
            kind=kind,
            reward=self.task_reward,
            mean_score=mean,
            labels=list(self.labels or ()),
            logit_mask=self.logit_mask,
            longest_prompt=every.longest_prompt,
            longest_row=every.longest_row,
            longest_reply=every.longest_reply,
            image_tokens=every.image_tokens,
            largest_image=every.largest_image,
            evaluates=any(parts for split, parts in self.splits.items() if split != "train"),
            batches=self,
        )

    def _overridden(self, framing: Framing) -> Framing:
        return framing.overridden(self.as_chat, self.system_prompt, self.prompt_template, self.add_special_tokens)

    def _with_own_settings(self, needs: Needs) -> Needs:
        """Where this data does not say how to frame its rows, they are framed as the module's were in training."""
        if isinstance(needs, ScorerNeeds):
            self._framing, self._joins_turns = self._overridden(needs.reader.framing), False
            return replace(needs, reader=replace(needs.reader, max_length=self.max_length or needs.reader.max_length))
        self._framing = self._overridden(needs.codec.framing)
        self._joins_turns = not needs.codec.has_encoder
        return replace(needs, samples_in_validation=needs.samples_in_validation or bool(self.task_reward))

    def _prepare_splits(self, needs: Needs, wanted: list[str], device: torch.device) -> Needs:
        """Rows may call for another framing. All are then read again with it, so that one framing fits them all."""
        needs, self._forms = self._with_framing(needs), set()
        tokenizer = (needs.reader if isinstance(needs, ScorerNeeds) else needs.codec).tokenizer
        is_bare = self._framing.prompt_template == BARE
        may_chat = self.as_chat is None and self.prompt_template is None
        self._instructions_are_chats = bool(tokenizer.chat_template) and may_chat and is_bare
        try:
            splits = {wanted[0]: self._prepare_split(needs, wanted[0], device)}
            if "images" in self._forms and self._forms - {"images", "chat"} and wanted[0] == "train":
                self._framing = replace(self._framing, as_chat=True)  # Rows without images are framed as those with.
            elif self._forms == {"instruction"} and is_bare and self._joins_turns:
                self._framing = replace(self._framing, prompt_template=BARE + layouts.SEPARATOR)
            else:
                all_chats = self._forms - {"images"} == {"chat"}
                if all_chats and may_chat and wanted[0] == "train":  # This changes none of those rows.
                    self._framing = replace(self._framing, as_chat=True)
                    needs = self._with_framing(needs)
                self.splits = splits | {split: self._prepare_split(needs, split, device) for split in wanted[1:]}
                return needs
        except UsageError as error:
            chosen = "enable_thinking" in self._framing.chat_template_kwargs
            if chosen or not isinstance(error.__context__, ThinkingIsOff):
                raise
            self._framing = self._framing.with_variables({"enable_thinking": True})
        return self._prepare_splits(needs, wanted, device)

    def _with_framing(self, needs: Needs) -> Needs:
        if isinstance(needs, ScorerNeeds):
            return replace(needs, reader=replace(needs.reader, framing=self._framing))
        return replace(needs, codec=needs.codec.framed(self._framing))

    def _prepare_split(self, needs: Needs, split: str, device: torch.device) -> dict[str, Split]:
        training, label_replies = split == "train", list((self.labels or {}).values())
        limits = self.max_prompt_length, self.max_length, self.truncation_side
        tokenising = Tokenising(needs, split, *limits, label_replies, self.appends_stop)
        self._bare_prompts, self._needs_prompts = tokenising.samples, tokenising.needs_prompts
        scores = self.view in ("scored", "texts") and (training or not tokenising.samples)
        if scores and self.scorer:
            self.scorer.to(device)

        reader = copy.copy(self)  # A stream is read later, when another split has changed the settings above.
        make = partial(prepare, tokenising=tokenising, scorer=self.scorer if scores else WeightedSum(None))
        prepared = {}
        for name, (source, origin) in self._sources_of(split).items():
            examples = reader._chosen(split, source, origin)
            if training and name:
                examples = partial(from_source, name, examples)
            if training and is_stream(source) and not (self._holds_out or self.max_rows["train"]):
                prepared[name] = Stream(examples, partial(make, may_cache=False), source).or_whole()
            else:
                prepared[name] = make(partial(within_memory, examples), may_cache=is_on_disk(source))
            announce(f"{split} {name}".strip(), prepared[name].summary, not self.trainer or self.trainer.is_global_zero)
        return {"": Mixture(prepared, self.weights)} if training and self._mixed() else prepared

    def _check_columns(self, needs: PolicyNeeds) -> None:
        """Some source of each split must have what the rewards need. They get None from the others."""
        for split, parts in self.splits.items():
            if parts and (needs.view == "prompts" or (split != "train" and needs.samples_in_validation)):
                columns = {name: row for part in parts.values() for name, row in part.summary.columns.items()}
                if split != "train" and self._mixed():  # Evaluation need not cover every training source.
                    columns |= {name: "" for _, name in needs.reward.missing_columns(columns)}
                needs.reward.check_columns(columns)
                for own in (part.summary.columns for part in parts.values()):
                    own |= {name: "" for _, name in needs.reward.missing_columns(own)}

    def _mixed(self) -> dict[str, Any]:
        names = (*layouts.COLUMNS, "answer", *self.task_columns, *map(str.lower, self.columns.values()))
        return sources_to_mix(self.sources["train"], self.weights, names)

    def _training_sources(self) -> dict[str, Any]:
        return self._mixed() or {"": self.sources["train"]}

    def _sources_of(self, split: str) -> dict[str, tuple[Any, str]]:
        """Each named part of a split: its source, and the split that the source was given as."""
        source = self.sources[split]
        training = {name: (part, "train") for name, part in self._training_sources().items()}
        parts = training if split == "train" else {"": self.predict_source() if split == "predict" else (source, split)}
        if isinstance(source, Mapping) and split in ("validation", "test"):
            parts = {name: (part, split) for name, part in source.items()}
        if split == "validation" and self._holds_out:
            for name in training.keys() & (source or {}).keys():
                raise UsageError(f"The rows held out of {name!r} take that name in validation. Rename your other set.")
            parts = training | (parts if source else {})
        return {name: part for name, part in parts.items() if part[0] is not None}

    @property
    def _holds_out(self) -> bool:
        return self.validation_fraction > 0 and isinstance(self.sources["validation"], Mapping | None)

    def _chosen(self, split: str, source: Any, origin: str) -> Examples:
        """A way to iterate over the split's examples, after any holding out and subset."""
        chosen: np.ndarray | None = None
        holds_out = origin == "train" and self._holds_out
        limit = self.max_rows.get(origin if origin != "train" else split)
        most = self.max_rows.get(origin) if is_stream(source) else None
        if is_stream(source) and holds_out and most is None:
            warnings.warn(
                "validation_fraction reads the whole stream first. To avoid that, give `validation`.", stacklevel=1
            )

        def examples() -> Iterator[tuple[str, Example]]:
            rows = islice(self.examples(origin, source), most)
            return (row for i, row in enumerate(rows) if chosen is None or chosen[i])

        if holds_out or (limit and not most):
            keys = (self.split_key(example) for _, example in examples())
            chosen = choose(keys, self.validation_fraction * holds_out, split != "train", limit, self.seed)
        return examples
