"""A sequence classifier that reads a prompt and a reply. Training and scoring share this one reading."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import Tensor

from lit_rl.errors import UsageError, require, require_choice
from lit_rl.models.load import Loaded
from lit_rl.models.network import Network, align_left
from lit_rl.models.towers import sees
from lit_rl.text.codec import Codec
from lit_rl.text.framing import ROW_FRAMING, Framing
from lit_rl.text.media import CANNOT_SEE, FIRST_PICTURE_ID, image_parts, text_only
from lit_rl.text.messages import Message, read_messages, read_template_columns
from lit_rl.text.template import CALLS, MARK, REASONING, reasoning_of, with_inline_thought
from lit_rl.types import Example, Prompt, Rows, padded

if TYPE_CHECKING:
    from lit_rl.text.processing import Processing

Reads = Literal["joined", "pair", "completion"]
Reply = str | Message | list[Message]  # A list is all that followed the prompt, as in an episode.


@dataclass
class Reading:
    """How text reaches a scorer. A `RewardModel` stores this in its export.

    Args:
        reads: The prompt and reply as one string, as the tokenizer's text pair, or the reply alone. Chat
            goes through the tokenizer's template when it has one.
        max_length: Longer inputs lose the start of the prompt, and then the start of the reply.
        sigmoid: Whether a single output is the logit of a probability.
        framing: Whether rows become chats, their system prompt and the template's variables. A scorer has no use
            for the rest, since rewards see a prompt without its prompt template.
    """

    reads: Reads = "joined"
    max_length: int | None = None
    sigmoid: bool = False
    framing: Framing = field(default_factory=Framing)

    def __post_init__(self) -> None:
        require_choice("reads", self.reads, ("joined", "pair", "completion"))

    def saved(self) -> dict[str, Any]:
        """Its part of a module's saved state."""
        own = {"reads": self.reads, "max_length": self.max_length, "sigmoid": self.sigmoid}
        return {"reading": own} | self.framing.saved()

    def restored(self, state: Mapping[str, Any]) -> Self:
        return replace(self, **state.get("reading", {}), framing=self.framing.restored(state))


def agree_on_padding(model: Any, tokenizer: Any) -> Any:
    """Give the model a pad id if it has none, and return a tokenizer that pads with it, on the right.

    A decoder scores the last token that is not its pad id, so plain transformers needs both to score a batch.
    """
    configs = model.config.get_text_config(), model.config
    # EOS comes last, since a text may end with it.
    ids = [getattr(config, "pad_token_id", None) for config in configs[:1]]
    ids += [getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "unk", "eos")]
    pad = next((token for token in ids if token is not None and 0 <= token < len(tokenizer)), None)
    if pad is None:
        return tokenizer
    for config in configs:
        config.pad_token_id = pad
    if (tokenizer.pad_token_id, tokenizer.padding_side) != (pad, "right"):
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.convert_ids_to_tokens(pad), "right"
        tokenizer.init_kwargs["padding_side"] = "right"  # It is saved only from there.
    return tokenizer


def window(model: Any, tokenizer: Any) -> int:
    """The most tokens that an encoder or classifier can read."""
    config = model.config.get_text_config() if sees(model.config) else model.config
    positions = getattr(config, "max_position_embeddings", None) or 2**20
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    reserved = getattr(table, "padding_idx", None)  # RoBERTa's positions start after its pad id.
    return min(positions - (0 if reserved is None else reserved + 1), tokenizer.model_max_length)


@dataclass
class _AnyModel:
    has_encoder: bool = False
    vocabulary: int = FIRST_PICTURE_ID
    stop_ids: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Reader:
    """Tokenises a prompt and a reply for a scorer that has `window` positions. See `Reading`."""

    tokenizer: Any
    reads: Reads
    window: int
    max_length: int | None
    framing: Framing = field(default_factory=Framing)
    processing: "Processing | None" = None

    @property
    def limit(self) -> int:
        return min(self.window, self.max_length or self.window)

    def encode(
        self, prompt: Prompt, reply: Reply, columns: Mapping[str, Any] | None = None, training: bool = False
    ) -> tuple[list[int], list[int], bool]:
        """Token ids, their segment ids, and whether the text was cut to fit."""
        tokenizer = self.tokenizer
        texts, special = self._texts(prompt, reply, dict(columns or {}), training)
        if self.processing and not special:
            return self._with_pictures(self.processing, texts[0])
        encoded = tokenizer(*texts, add_special_tokens=special, return_special_tokens_mask=True, verbose=False)
        ids = encoded["input_ids"] or [tokenizer.eos_token_id or 0]
        types = encoded.get("token_type_ids") or [0] * len(ids)
        # Dropping the earliest ordinary tokens keeps the reply, and the tokens that frame the input.
        ordinary = [i for i, framing in enumerate(encoded["special_tokens_mask"]) if not framing]
        cut = set(ordinary[: max(len(ids) - self.limit, 0)])
        kept = [i for i in range(len(ids)) if i not in cut]
        return [ids[i] for i in kept], [types[i] for i in kept], bool(cut)

    def _with_pictures(self, processing: "Processing", chat: str) -> tuple[list[int], list[int], bool]:
        """A cut takes the earliest tokens that belong to no picture."""
        ids = Codec(self.tokenizer, _AnyModel(), processing=processing).encode(chat)
        words = [i for i, shown in enumerate(processing.marks(ids, self.tokenizer)) if not shown]
        cut = set(words[: max(len(ids) - self.limit, 0)])
        require(
            not cut or len(cut) < len(words),
            f"The images take {len(ids) - len(words)} tokens, and the scorer reads only {self.limit}. Raise "
            "max_length, or give images fewer tokens with `processor_kwargs`.",
        )
        kept = [token for i, token in enumerate(ids) if i not in cut]
        return kept, [0] * len(kept), bool(cut)

    def _texts(self, prompt: Prompt, reply: Reply, columns: dict[str, Any], training: bool) -> tuple[list[str], bool]:
        """One text or a pair, and whether the tokenizer must add its special tokens."""
        turns: list[Any] = [prompt] if isinstance(prompt, str) else prompt or [""]
        turns = read_messages(turns, "the prompt") if isinstance(turns[0], dict) else turns
        following: Any = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
        following = read_messages(following if isinstance(following, list) else [following], "the completion")
        example = Example(turns, columns=columns)
        example = self.framing.apply(example.as_chat() if example.is_chat else example)
        turns, chat = example.turns, example.is_chat
        if chat and turns[-1]["role"] == "assistant" and not turns[-1].get("tool_calls"):  # the reply's start
            following[0] = following[0] | {"content": turns[-1]["content"] + following[0]["content"]}
            turns = turns[:-1]
        *earlier, message = following
        if self.reads == "completion" or (turns == [""] and not earlier):
            return [spelt_out(message)], True
        if chat and self.tokenizer.chat_template:
            return [self._rendered([*turns, *earlier], message, read_template_columns(columns), training)], False
        require(not image_parts([*turns, *earlier]), CANNOT_SEE)
        context = "".join(turn if isinstance(turn, str) else f"{spelt_out(turn)}\n" for turn in [*turns, *earlier])
        return [context, spelt_out(message)] if self.reads == "pair" else [context + spelt_out(message)], True

    def _rendered(self, context: list[Message], reply: Message, columns: Mapping[str, Any], training: bool) -> str:
        """A training row may lose nothing. In scoring, what else a template leaves out was never trained on."""
        template = self.framing.template(self.tokenizer, columns, self.processing)
        try:
            template.check([*context, reply]) if training else template.check([*context, reply], CALLS)
        except UsageError as error:
            raise UsageError(
                f"{str(error).partition('. ')[0]}, so the reward model cannot read them. Give it a `tokenizer` whose "
                "template shows them, or set reads='completion' to score the last reply alone."
            ) from error
        if reasoning_of(reply) and not template.shows([*context, reply], *REASONING):
            marked = with_inline_thought(reply | dict.fromkeys(REASONING, MARK))
            require(
                not training or MARK in template.render([*context, marked]),
                "The chat template strips a reply's reasoning, so the reward model cannot read it. Give it a "
                "`tokenizer` whose template shows reasoning, or remove the reasoning.",
            )
            reply = with_inline_thought(reply)
        return template.render([*context, reply])


def _read(turns: Any) -> Any:
    return read_messages(turns, "the chat") if image_parts(turns) else turns


def spelt_out(message: str | Message) -> str:
    """A message's reasoning, content and tool calls as plain text, for a reader without a chat template."""
    if isinstance(message, str):
        return message
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [reasoning_of(message), text_only([message])[0].get("content"), *calls]))


class Scorer(Network):
    def __init__(
        self,
        loaded: Loaded,
        tokenizer: Any,
        reading: Reading,
        dtype: torch.dtype = torch.float32,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__(loaded, dtype, activation_checkpointing)
        self.tokenizer, self.reading = tokenizer, reading

    @property
    def reader(self) -> Reader:
        reading, size = self.reading, window(self.core, self.tokenizer)
        return Reader(self.tokenizer, reading.reads, size, reading.max_length, reading.framing, self.processing)

    def forward(self, rows: Rows) -> Tensor:
        """`[N, classes]`, from rows whose `prompt_ids` hold the whole text."""
        ids, mask = align_left(rows.prompt_ids, rows.prompt_mask)
        inputs = {"attention_mask": mask.long()}
        if rows.extras["prompt_types"].any():
            inputs["token_type_ids"] = align_left(rows.extras["prompt_types"], rows.prompt_mask)[0]
        # A decoder scores the last token that is not its pad id. If it has none, lend it one that no row
        # ends with.
        config = self.core.config.get_text_config()
        own_pad = pad = getattr(config, "pad_token_id", None)
        if pad is None:
            pad = min(set(range(len(rows) + 1)) - set(rows.prompt_ids[:, -1].tolist()))
        config.pad_token_id = pad
        inputs["input_ids"] = ids.masked_fill(~mask, pad)
        try:
            if not self.has_pictures(inputs["input_ids"]):
                return self._classified(**inputs)
            from lit_rl.models.vision_probe import over_whole_rows

            return over_whole_rows(self, partial(self._classified, use_cache=False), inputs)
        finally:
            config.pad_token_id = own_pad

    def _classified(self, **inputs: Any) -> Tensor:
        with self.autocast():
            return self.core(**inputs).logits.float()

    def check_sharded(self) -> None:
        if self.sight and self.processing:
            from lit_rl.models.vision_probe import tried_early

            tried_early(self)

    @torch.no_grad()
    def logits(
        self,
        prompts: Sequence[Prompt],
        replies: Sequence[Reply],
        batch_size: int,
        columns: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """`[N, classes]` on the CPU, computed in batches of similar length. Each column has a value for each row."""
        framing = {name.lower(): values for name, values in (columns or {}).items() if name.lower() in ROW_FRAMING}
        # These keep their pictures alive until they are scored.
        prompts, replies = ([_read(x) for x in part] for part in (prompts, replies))
        reader = self.reader
        encoded = [
            reader.encode(prompt, reply, {name: values[i] for name, values in framing.items()})
            for i, (prompt, reply) in enumerate(zip(prompts, replies, strict=True))
        ]
        (ids, mask), (types, _) = (padded([row[part] for row in encoded], "left") for part in (0, 1))  # type: ignore[misc]
        rows = Rows(prompt_ids=ids, prompt_mask=mask, extras={"prompt_types": types}).to(self.device)
        order = rows.sizes.argsort(stable=True)
        with torch.autocast(self.device.type, enabled=False):  # A score must not depend on the Trainer.
            logits = torch.cat([self(piece) for piece in rows.select(order).split(batch_size)])
        return logits[order.argsort()].cpu()
