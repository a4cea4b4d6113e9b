"""Tokenises an `Example` into the record that an algorithm's view needs."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from lit_rl.datamodules.reading.good_or_bad import is_good, is_marked_bad, label_of
from lit_rl.datamodules.reading.layouts import number
from lit_rl.datamodules.serving.cut_off import without_false_stops
from lit_rl.datamodules.serving.trajectories import trajectory_pair
from lit_rl.datamodules.serving.truncation import cut_prompt, fit
from lit_rl.errors import UsageError, require
from lit_rl.models.scorer import spelt_out
from lit_rl.text.codec import Dialogue, trained_replies
from lit_rl.text.example import with_reply
from lit_rl.text.messages import Message
from lit_rl.training.needs import Needs, PolicyNeeds, ScorerNeeds
from lit_rl.types import Example

if TYPE_CHECKING:
    from lit_rl.text.processing import Processing

Record = dict[str, Any]
CUTS_IMAGE = "too long, and a cut would remove some of an image"


class Skip(Exception):
    """The row is dropped, and counted under this reason."""


@dataclass
class Tokenising:
    """How one split's examples become records.

    Args:
        needs: The algorithm's, with the data module's own framing.
        split: Validation and test rows may be sampled from as well as scored. Rows to predict need no output.
        side: Where to cut. None drops a row instead.
        label_replies: In a label task, each label's reply.
        appends_stop: Whether the last output ends with the stop token.
    """

    needs: Needs
    split: str
    max_prompt_length: int | None
    max_length: int | None
    side: str | None
    label_replies: list[str]
    appends_stop: bool

    @property
    def training(self) -> bool:
        return self.split == "train"

    @property
    def policy(self) -> PolicyNeeds:
        assert isinstance(self.needs, PolicyNeeds)
        return self.needs

    @property
    def tokenizer(self) -> Any:
        return (self.needs.reader if isinstance(self.needs, ScorerNeeds) else self.needs.codec).tokenizer

    @property
    def processing(self) -> "Processing | None":
        return (self.needs.reader if isinstance(self.needs, ScorerNeeds) else self.needs.codec).processing

    @property
    def samples(self) -> bool:
        if isinstance(self.needs, ScorerNeeds):
            return False
        if self.split == "predict":
            return not self.label_replies
        return self.needs.view == "prompts" or (not self.training and self.needs.samples_in_validation)

    @property
    def needs_prompts(self) -> bool:
        """False where an environment can supply them."""
        return isinstance(self.needs, ScorerNeeds) or not self.needs.has_environment

    def settings(self) -> list[Any]:
        """What the records depend on, other than the examples and the tokenizer."""
        needs, own = self.needs, [value for name, value in vars(self).items() if name != "needs"]
        if isinstance(needs, ScorerNeeds):
            return [own, needs.reader.reads, needs.reader.limit, needs.reader.framing]
        sampled = [(needs.room(s), s.max_length_ratio) for s in (needs.sampling, needs.eval_sampling)]
        return [own, needs.view, needs.codec.settings(), needs.context, needs.has_environment, self.samples and sampled]

    def __call__(self, example: Example) -> Record:
        """A record may hold tokens to compute a loss on, a prompt to sample from, or both."""
        view = self.needs.view
        if self.split == "predict" and view == "texts":
            require(example.reply is not None, "There is no output to score. Add a `completion`.")
            return self._texts(replace(example, score=0))
        record: Record = {"cut": False}
        if self._gives_loss(example):
            _check_replies(example, view)
            if view == "texts":
                record |= self._texts(example)
            else:
                record |= without_false_stops(self._sequences(example), example, self.policy.codec.stop_ids)
        if self.samples or (self._chooses_label and view != "texts"):
            record |= self._prompt(example, record)
        return record

    @property
    def _chooses_label(self) -> bool:
        """In a label task, evaluation and prediction choose the label whose reply is likeliest."""
        return bool(self.label_replies) and not self.training

    def _gives_loss(self, example: Example) -> bool:
        view = self.needs.view
        if view == "prompts" or self.split == "predict":
            return False
        if view == "demonstrations" and not self.label_replies and is_marked_bad(example):
            raise Skip("a `label` that is false")
        # A validation row that can be sampled from may lack what a loss needs. Any other row must have it.
        return not self.samples or _has_all_parts(example, view)

    def _limited(self, prompt: list[int], limit: int | None) -> list[int]:
        if self.side is None and limit is not None and len(prompt) > limit:
            raise Skip("too long")
        codec = self.policy.codec
        kept = cut_prompt(prompt, limit, self.side or "left", codec.special_ids, codec.has_encoder)
        if len(kept) < len(prompt):
            self._check_cut([prompt], [kept])
        return kept

    def _check_cut(self, whole: list[list[int]], kept: list[list[int]]) -> None:
        """A row that lost any of a picture would be answered or learnt without it."""
        if processing := self.processing:
            before, after = (sum(processing.marks(chain(*parts), self.tokenizer)) for parts in (whole, kept))
            if after < before:
                raise Skip(CUTS_IMAGE)

    def _prompt(self, example: Example, record: Record) -> Record:
        """The part of a record that is sampled from. `record` is the part for the loss, if there is one."""
        needs = self.policy
        only_text = example.context == [""] and "text" in example.columns and not needs.has_environment
        if only_text and (needs.view == "prompts" or self.split == "predict"):
            raise UsageError(
                f"{needs.algorithm} needs prompts, but there is only `text`. To sample from it, set "
                "columns={'prompt': 'text'}."
            )
        sampling = needs.sampling if needs.view == "prompts" and self.training else needs.eval_sampling
        room = needs.room(sampling)
        text = example.model_prompt or (example.prompt if example.is_chat else example.context)
        whole = needs.codec.prompt_ids(text, example.columns)
        ids = self._limited(whole, self.max_prompt_length or self._implied_prompt_limit(room, record))
        if self.samples:
            needs.check_room(len(ids), sampling)
        if needs.check_prompt and self.split != "predict":
            needs.check_prompt(needs.codec, example.prompt, example.columns, room)
        prompt: Record = {"prompt": example.prompt, "columns": example.columns}
        if self._chooses_label:
            prompt["choices"] = [self._last_exchange(example, reply)[1] for reply in self.label_replies]
            longest = max(map(len, prompt["choices"]))
            if needs.context and needs.overflows(len(ids), longest):
                ids = self._limited(ids, needs.context - longest)
        return prompt | {"sample_ids": ids, "cut": record["cut"] or len(ids) < len(whole)}

    def _implied_prompt_limit(self, room: int, record: Record) -> int | None:
        """Where to cut a prompt if `max_prompt_length` is not set. Its response needs `room` tokens."""
        context, max_length = self.policy.context, self.max_length
        if max_length is not None and self.needs.view == "prompts":
            require(max_length > room, f"max_length is {max_length}, which the response fills. Raise max_length.")
            return max_length - room
        if max_length is not None and self.split == "predict":
            # This limit was chosen for the training rows, so a long response may not take more than half of it.
            return max(max_length - (1 if self.label_replies else room), max_length // 2)
        if "ids" in record and record["cut"]:
            # The row was cut for its loss. The prompt keeps as many tokens as that left of the other party's turns.
            kept = len(record["ids"]) + record["masks"][0].count(False)
            return kept if context is None else max(min(kept, context - room), 1)
        return None

    def _last_exchange(self, example: Example, reply: str | Message) -> Dialogue:
        example = replace(example, turns=with_reply(example.context, reply), reply_turns=1)
        return self.policy.codec.last_exchange(example, self.appends_stop)

    def _sequences(self, example: Example) -> Record:
        """One sequence, or a pair of them. Where a chat takes several sequences, the others are `earlier`."""
        if self.needs.view == "pairs":
            return self._pair(example)
        if self.needs.view == "labelled":
            good, (prompt, reply) = is_good(example), self._last_exchange(example, example.turns[-1])
            return self._fitted([prompt], [reply]) | {"scores": [float(good)]}
        dialogues, kept = self.policy.codec.dialogues(example, self.appends_stop), []
        for dialogue in dialogues:
            try:
                kept.append(self._fitted(dialogue[:-1], dialogue[-1:]))
            except Skip as reason:  # One sequence may be left out, unless nothing may be cut or it carries the score.
                if (
                    self.side is None
                    or str(reason) == CUTS_IMAGE
                    or (self.needs.view == "scored" and dialogue is dialogues[-1])
                ):
                    raise
        if not kept:
            raise Skip("too long" if dialogues else "no reply to train on")
        cut = len(kept) < len(dialogues) or any(sequence["cut"] for sequence in kept)
        record = kept[-1] | {"cut": cut}
        if self.needs.view == "scored":
            record["scores"] = [number(example.score)]
        if len(kept) > 1:
            record["earlier"] = kept[:-1]
        return record

    def _pair(self, example: Example) -> Record:
        codec, stop = self.policy.codec, self.appends_stop
        if isinstance(example.rejected, list):
            record = trajectory_pair(example, codec, stop, self._fitted)
        else:
            (prompt, chosen), (other, rejected) = (codec.last_exchange(side, stop) for side in example.sides())
            require(prompt == other, "The two replies cannot both continue the prompt's last message. Remove it.")
            record = self._fitted([prompt], [chosen, rejected])
        if record["completions"][0] == record["completions"][1]:
            raise Skip("the replies differ only past the cut" if record["cut"] else "identical replies")
        return record

    def _fitted(self, context: Dialogue, replies: list[list[int]]) -> Record:
        """The context and each of its replies, cut to the limits."""
        codec, view = self.policy.codec, self.needs.view
        length = len(context[0])
        context[0] = self._limited(context[0], self.max_prompt_length)
        limit = min(filter(None, (self.max_length, self.policy.context)), default=None)
        fitted = fit(context, replies, limit, self.side or "left", codec.special_ids, codec.has_encoder)
        if fitted is None or (fitted.cut and self.side is None):
            raise Skip("too long")
        if fitted.cut:
            for reply, completion in zip(replies, fitted.completions, strict=True):
                self._check_cut([*context, reply], [fitted.prompt, completion])
        if view == "scored" and self.side == "right" and limit and sum(map(len, context)) >= limit:
            raise Skip("the cut would remove the scored reply")
        record = {"ids": fitted.prompt, "completions": fitted.completions, "masks": fitted.masks}
        return record | {"cut": fitted.cut or len(context[0]) < length}

    def _texts(self, example: Example) -> Record:
        assert isinstance(self.needs, ScorerNeeds)
        replies = [side.completion for side in example.sides()]
        encode = partial(self.needs.reader.encode, training=self.split != "predict")
        ids, types, cut = zip(*(encode(example.prompt, reply, example.columns) for reply in replies), strict=True)
        if any(cut) and self.side is None:
            raise Skip("too long")
        if len(ids) == 2 and ids[0] == ids[1]:
            raise Skip("the replies differ only past the cut" if any(cut) else "identical replies")
        scores = [1.0, 0.0] if len(ids) == 2 else [number(example.score)]
        return {
            "texts": ids,
            "types": types,
            "prompt": example.prompt,
            "replies": list(map(_spelt, replies)),
            "scores": scores,
            "cut": any(cut),
        }


def _has_all_parts(example: Example, view: str) -> bool:
    """Whether the row has a reply, and whatever else this view's loss compares it with."""
    if example.reply is None:
        return False
    if view == "scored":
        return example.score is not None
    if view == "labelled":
        return label_of(example) is not None or example.rejected is not None
    return view != "pairs" or example.rejected is not None


def _spelt(completion: str | list[Message]) -> str:
    return completion if isinstance(completion, str) else "\n".join(map(spelt_out, completion))


def _check_replies(example: Example, view: str) -> None:
    if example.reply is None:
        count = len(example.turns)
        problem = "There is a prompt but no output" if count == 1 else f"The {count} turns end without an output"
        odd = ", an odd number of turns" if count > 1 and not example.is_chat else ""
        raise UsageError(
            f"{problem}{odd}. This algorithm learns from outputs: add a `completion` or a last assistant turn."
        )
    require(
        view != "pairs" or example.rejected is not None,
        "This algorithm learns from pairs. Give each row a `chosen` and a `rejected` reply.",
    )
    paired = example.rejected is not None and view in ("pairs", "texts")
    outputs, sides = example.turns[1::2], example.sides() if paired or view == "labelled" else []
    if example.is_chat:
        outputs = [[example.turns[i]] for i in trained_replies(example.turns)]
        counted = sides if isinstance(example.rejected, list) else sides[:1]
        if view != "texts" and any(max(trained_replies(s.turns), default=0) < len(s.context) for s in counted):
            raise Skip("no reply to train on")
    outputs = [side.completion for side in sides] or outputs
    if not all(_spelt(output).strip() for output in outputs):
        raise Skip("an empty output")
    if paired and outputs[0] == outputs[1]:
        raise Skip("identical replies")
