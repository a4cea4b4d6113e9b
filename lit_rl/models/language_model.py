"""The ways to run a transformers language model up to its output head."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from lit_rl.errors import require
from lit_rl.internals import attention_of, emptied, using_attention
from lit_rl.models.hybrids import KEYWORD, Mixing, divert
from lit_rl.models.load import Loaded
from lit_rl.models.network import Network, align_left, layer_stacks
from lit_rl.models.packing import Packing
from lit_rl.models.rope import rope_by_row
from lit_rl.types import Rows, Sequences

if TYPE_CHECKING:  # A run on text does not import it.
    from lit_rl.models.vision import Shown


class LanguageModel(Network):
    """A decoder-only or encoder-decoder model. `model` is the transformers or peft model itself."""

    def __init__(
        self,
        loaded: Loaded,
        dtype: torch.dtype = torch.float32,
        freeze_encoder: bool = False,
        activation_checkpointing: bool = False,
    ) -> None:
        model = loaded.model
        require(
            model.can_generate() and model.get_output_embeddings() is not None,
            f"A {type(model).__name__} cannot generate text. The policy must be a language model with its "
            "head, such as AutoModelForCausalLM gives.",
        )
        has_encoder = bool(model.config.is_encoder_decoder)
        if freeze_encoder:
            require(has_encoder, "freeze_encoder is set, but the policy has no encoder. Turn it off.")
            model.get_encoder().requires_grad_(False)
        super().__init__(loaded, dtype, activation_checkpointing)

        self.has_encoder = has_encoder
        config = self.text_config
        self.context: int | None = getattr(config, "max_position_embeddings", None) or getattr(
            config, "max_seq_len", None
        )
        self.rope_switch = rope_by_row(self.core)
        self.vocabulary: int = self.core.get_input_embeddings().weight.shape[0]
        self.stop_ids = [token for token in self._special("eos_token_id") if token < self.vocabulary]
        # Tokens that the decoder is given rather than chooses, such as BART's </s><s>.
        self.decoder_prefix: list[int] = []
        if self.has_encoder:
            start = self._special("decoder_start_token_id") or self._special("bos_token_id")
            start = start or self._special("pad_token_id")
            require(start, "The model's config has no decoder_start_token_id. Set one.")
            self.decoder_prefix = start + self._special("forced_bos_token_id")
        arguments = inspect.signature(self.core.forward).parameters
        self.takes_positions = "position_ids" in arguments
        self.cache_argument = next(
            (name for name in ("cache", "past_key_values", "cache_params") if name in arguments), None
        )

    def _special(self, name: str) -> list[int]:
        value = getattr(self.core.generation_config, name, None)
        value = getattr(self.core.config, name, None) if value is None else value
        return [] if value is None else [value] if isinstance(value, int) else list(value)

    def overflows(self, prompt: int, completion: int) -> bool:
        """Whether so many tokens exceed the model's positions."""
        used = max(prompt, completion + len(self.decoder_prefix) - 1) if self.has_encoder else prompt + completion
        return self.context is not None and used > self.context

    def check_sampling(self, prompt: int, new: int, origin: str) -> None:
        """Refuse a response during which the model would change how it reads every earlier position."""
        require(
            self.rope_switch is None or not prompt <= self.rope_switch < prompt + new - 1,
            f"{origin} has {prompt} tokens, and with {new} new ones it passes {self.rope_switch}, where this "
            "model's longrope changes the rotation of every position. Its samples could not be trained on as they "
            "were drawn. Allow fewer new tokens, or cut prompts with the data's max_prompt_length.",
        )

    def separate_rows(self, rows: Sequences) -> Tensor:
        """The plain way, right for any causal model: whole rows with their padding at the end."""
        real = torch.cat([rows.prompt_mask, rows.present], 1)
        ids, mask = align_left(torch.cat([rows.prompt_ids, rows.completion_ids], 1), real)
        actions, _ = align_left(torch.cat([torch.zeros_like(rows.prompt_mask), rows.mask], 1), real)
        # No token sees the padding after it, and masking it would take a matrix for each row.
        inputs = {"input_ids": ids[:, :-1], "attention_mask": torch.ones_like(ids[:, 1:])}
        if self.rope_switch is not None:
            inputs["position_ids"] = mask[:, 1:].cumsum(1) - 1
        if self.sight and self.has_pictures(ids * mask):
            from lit_rl.models.vision_probe import over_whole_rows

            inputs["input_ids"] = ids.masked_fill(~mask, 0)[:, :-1]
            return over_whole_rows(self, lambda **x: self.run(**x, use_cache=False)[0], inputs)[actions[:, 1:]]
        return self.run(**inputs, use_cache=False)[0][actions[:, 1:]]

    @property
    def mixers(self) -> set[str]:
        """The functions other than attention by which its layers mix tokens, as far as packing knows them.

        It is not cached, since the model may be sent to a new process, where they must be diverted again.
        """
        return divert(self.core)

    def packed_rows(self, rows: Sequences) -> Tensor:
        """All rows as one, without padding and with each distinct beginning once."""
        packing = Packing(rows, self)
        shown = self.shown(packing.tree.paths, packing.tree.paths >= 0)
        extra = (packing.show(shown) if shown else {}) | ({KEYWORD: Mixing(packing)} if self.mixers else {})
        with packing.applied(self.text_config) as inputs:
            hidden, _ = self.run(**inputs | extra, use_cache=False)
        return hidden.squeeze(0).index_select(0, packing.before_actions)

    def as_loaded(self, fast: Callable[[Sequences], Tensor]) -> Callable[[Sequences], Tensor]:
        """Packing is tried with the attention that the model was loaded with, which a trial may replace."""
        return using_attention(self.text_config, attention_of(self.text_config))(fast)

    def shown(self, ids: Tensor, mask: Tensor) -> "Shown | None":
        """What a pass needs to know of the pictures in these whole rows, or None if they have none."""
        if not (self.sight and self.has_pictures(ids * mask)):
            return None
        from lit_rl.models.vision import Shown

        return Shown.of(self, ids, mask)

    def extend(
        self, ids: Tensor, mask: Tensor, cache: Any, shown: "Shown | None" = None, shifts: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """Run a causal model on more tokens. `mask` covers the cached tokens too.

        In rows with pictures, a prompt's tokens come with their part of `shown`, and later ones with `shifts` `[n, 1]`.
        """
        layers = getattr(cache, "layers", None)
        attends = not layers or any(hasattr(layer, "keys") for layer in layers)
        seen = mask if attends else mask[:, -ids.shape[1] :]  # A recurrent model has no earlier tokens to mask.
        inputs = {"input_ids": ids, "attention_mask": seen.long(), str(self.cache_argument): cache}
        if self.takes_positions:
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        if shown:
            inputs |= shown.inputs(inputs.get("position_ids"))
        elif shifts is not None and self.takes_positions:
            inputs["position_ids"] = inputs["position_ids"] + shifts
        return self.run(**inputs, use_cache=True)

    def encode(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """The encoder's states and mask for each distinct prompt, and which of them each row has."""
        ids, mask, owner = rows.distinct_prompts()
        ids, mask = align_left(ids, mask)
        with self.autocast():
            states = self.core.get_encoder()(input_ids=ids, attention_mask=mask.long())[0]
        return states, mask, owner

    def decode(self, ids: Tensor, states: Tensor, mask: Tensor, **options: Any) -> tuple[Tensor, Any]:
        encoded = BaseModelOutput(last_hidden_state=states)
        return self.run(decoder_input_ids=ids, encoder_outputs=encoded, attention_mask=mask.long(), **options)

    def encoded_rows(self, rows: Sequences) -> Tensor:
        """The plain way for an encoder-decoder model."""
        rows = self._one_turn_per_row(rows)
        prefix = rows.completion_ids.new_tensor(self.decoder_prefix).expand(len(rows), -1)
        ids = torch.cat([prefix, rows.completion_ids[:, :-1]], 1)
        states, mask, owner = self.encode(rows)
        hidden, _ = self.decode(ids, states.index_select(0, owner), mask[owner], use_cache=False)
        return hidden[:, prefix.shape[1] - 1 :][rows.mask]

    def _one_turn_per_row(self, rows: Sequences) -> Sequences:
        """Give every output a row of its own, whose prompt is the dialogue so far, as at inference."""
        if torch.equal(rows.mask, rows.present):
            return rows
        starts = rows.mask & ~nn.functional.pad(rows.mask[:, :-1], (1, 0))
        row, start = starts.nonzero(as_tuple=True)
        prompt, real, completion = rows.prompt_ids[row], rows.prompt_mask[row], rows.completion_ids[row]
        # An encoder's input closes with EOS, which moves to the end of the longer history.
        closed = torch.isin(prompt[:, -1:], prompt.new_tensor(self.stop_ids))
        earlier = torch.arange(completion.shape[1], device=row.device) < start[:, None]
        history, history_mask = align_left(
            torch.cat([prompt, completion, prompt[:, -1:]], 1), torch.cat([real[:, :-1], ~closed, earlier, closed], 1)
        )
        turn = starts.cumsum(1)
        ids, mask = align_left(completion, rows.mask[row] & (turn[row] == turn[row, start][:, None]))
        return Sequences(prompt_ids=history, prompt_mask=history_mask, completion_ids=ids, mask=mask)

    def run(self, **inputs: Any) -> tuple[Tensor, Any]:
        """The head's input at every position, and the cache. The head itself is given nothing to do."""
        with self._head_input(None) as captured, self.autocast():
            output = self.core(**inputs, return_dict=True)
        return captured[0], getattr(output, str(self.cache_argument), None)

    def own_logits(self, hidden: Tensor, alone: bool = False) -> Tensor:
        """The model's own head with whatever follows it: run one token, and swap `hidden` in at the head.

        What the layers make of that token is thrown away, so `alone` skips them.
        """
        token = torch.zeros(1, 1, dtype=torch.long, device=hidden.device)
        inputs = {"input_ids": token, "attention_mask": torch.ones_like(token)}
        if self.has_encoder:
            inputs["decoder_input_ids"] = token
        with emptied(layer_stacks(self) if alone else ()), self._head_input(hidden[None]), self.autocast():
            return self.core(**inputs, use_cache=False, return_dict=True).logits[0]

    @contextmanager
    def _head_input(self, replacement: Tensor | None) -> Iterator[list[Tensor]]:
        captured: list[Tensor] = []

        def swap(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            captured.append(inputs[0])
            return inputs[0][:, :0] if replacement is None else replacement.to(inputs[0].dtype)

        with self.core.get_output_embeddings().register_forward_pre_hook(swap):
            yield captured
