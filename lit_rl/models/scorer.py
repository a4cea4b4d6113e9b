"""A sequence classifier that reads a prompt and a reply. Training and scoring share this one reading."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import starmap
from typing import Any, Literal

import torch
from torch import Tensor

from lit_rl.errors import require_choice
from lit_rl.models.load import Loaded
from lit_rl.models.network import Network, align_left
from lit_rl.text.template import REASONING, Template, reasoning_of
from lit_rl.types import Message, Prompt, Rows, padded

Reads = Literal["joined", "pair", "completion"]


@dataclass
class Reading:
    """How text reaches a scorer. A `RewardModel` stores this in its export.

    Args:
        reads: The prompt and reply as one string, as the tokenizer's text pair, or the reply alone. Chat
            goes through the tokenizer's template when it has one.
        max_length: Longer inputs lose the start of the prompt, and then the start of the reply.
        sigmoid: Whether a single output is the logit of a probability.
    """

    reads: Reads = "joined"
    max_length: int | None = None
    sigmoid: bool = False

    def __post_init__(self) -> None:
        require_choice("reads", self.reads, ("joined", "pair", "completion"))


def window(model: Any, tokenizer: Any) -> int:
    """The most tokens that an encoder or classifier can read."""
    positions = getattr(model.config, "max_position_embeddings", None) or 2**20
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    reserved = getattr(table, "padding_idx", None)  # RoBERTa's positions start after its pad id.
    return min(positions - (0 if reserved is None else reserved + 1), tokenizer.model_max_length)


@dataclass(frozen=True)
class Reader:
    """Tokenises a prompt and a reply for a scorer that has `window` positions. See `Reading`."""

    tokenizer: Any
    reads: Reads
    window: int
    max_length: int | None

    @property
    def limit(self) -> int:
        return min(self.window, self.max_length or self.window)

    def encode(
        self, prompt: Prompt, reply: str | Message, columns: Mapping[str, Any] | None = None
    ) -> tuple[list[int], list[int], bool]:
        """Token ids, their segment ids, and whether the text was cut to fit."""
        tokenizer = self.tokenizer
        texts, special = self._texts(prompt, reply, columns)
        encoded = tokenizer(*texts, add_special_tokens=special, return_special_tokens_mask=True, verbose=False)
        ids = encoded["input_ids"] or [tokenizer.eos_token_id or 0]
        types = encoded.get("token_type_ids") or [0] * len(ids)
        # Dropping the earliest ordinary tokens keeps the reply, and the tokens that frame the input.
        ordinary = [i for i, framing in enumerate(encoded["special_tokens_mask"]) if not framing]
        cut = set(ordinary[: max(len(ids) - self.limit, 0)])
        kept = [i for i in range(len(ids)) if i not in cut]
        return [ids[i] for i in kept], [types[i] for i in kept], bool(cut)

    def _texts(self, prompt: Prompt, reply: str | Message, columns: Mapping[str, Any] | None) -> tuple[list[str], bool]:
        """One text or a pair, and whether the tokenizer must add its special tokens."""
        turns: list[Any] = [prompt] if isinstance(prompt, str) else prompt
        chat = bool(prompt) and isinstance(turns[0], dict)
        message = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
        if chat and turns[-1]["role"] == "assistant" and not turns[-1].get("tool_calls"):  # the reply's start
            turns, message = turns[:-1], message | {"content": turns[-1]["content"] + message["content"]}
        if self.reads == "completion" or not prompt:
            return [spelt_out(message)], True
        if chat and self.tokenizer.chat_template:
            template = Template(self.tokenizer).for_row(columns)
            template.check([*turns, message])
            if reasoning_of(message) and not template.shows([*turns, message], *REASONING):
                warnings.warn("The chat template leaves out a reply's reasoning, which is not scored.", stacklevel=1)
            return [template.render([*turns, message])], False
        context = "".join(f"{spelt_out(turn)}\n" if chat else turn for turn in turns)
        return [context, spelt_out(message)] if self.reads == "pair" else [context + spelt_out(message)], True


def spelt_out(message: str | Message) -> str:
    """A message's reasoning, content and tool calls as plain text, for a reader without a chat template."""
    if isinstance(message, str):
        return message
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [reasoning_of(message), message.get("content"), *calls]))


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
        return Reader(self.tokenizer, self.reading.reads, window(self.core, self.tokenizer), self.reading.max_length)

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
        try:
            with self.autocast():
                return self.core(input_ids=ids.masked_fill(~mask, pad), **inputs).logits.float()
        finally:
            config.pad_token_id = own_pad

    @torch.no_grad()
    def logits(self, prompts: list[Prompt], replies: list[str], batch_size: int) -> Tensor:
        """`[N, classes]` on the CPU, computed in batches of similar length."""
        encoded = list(starmap(self.reader.encode, zip(prompts, replies, strict=True)))
        (ids, mask), (types, _) = (padded([row[part] for row in encoded], "left") for part in (0, 1))  # type: ignore[misc]
        rows = Rows(prompt_ids=ids, prompt_mask=mask, extras={"prompt_types": types}).to(self.device)
        order = rows.sizes.argsort(stable=True)
        with torch.autocast(self.device.type, enabled=False):  # A score must not depend on the Trainer.
            logits = torch.cat([self(piece) for piece in rows.select(order).split(batch_size)])
        return logits[order.argsort()].cpu()
