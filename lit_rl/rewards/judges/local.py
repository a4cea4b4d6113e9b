"""A judge that is a transformers model in this process, which answers its questions in batches."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from lit_rl.errors import UsageError, require
from lit_rl.rewards.judges.reading import CUT_OFF, TOP_TOKENS, Odds, Unreadable
from lit_rl.text.template import Template
from lit_rl.types import padded

T = TypeVar("T")


class LocalJudge:
    """For each question it gives an answer, or the exception that stands for one."""

    def __init__(
        self, model: Any, tokenizer: Any, batch_size: int, max_tokens: int, request: Mapping[str, Any]
    ) -> None:
        require(
            request.keys() <= {"chat_template_kwargs"},
            f"Without a `url`, `request` can only have chat_template_kwargs, but it has {', '.join(request)}.",
        )
        self.model, self.tokenizer, self.batch_size, self.max_tokens = model, tokenizer, batch_size, max_tokens
        self.template = Template(tokenizer, variables=request.get("chat_template_kwargs") or {})
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        stops = model.generation_config.eos_token_id
        self.stops = sorted({*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id} - {None})
        controls = [x.content for x in tokenizer.added_tokens_decoder.values() if x.special and len(x.content) > 1]
        self._control_starts = re.compile(f"(?s)(?={'|'.join(map(re.escape, controls)) or '(?!)'}).")

    def write(self, questions: Sequence[str]) -> list[str | Exception]:
        def answers(rows: list[list[int]]) -> list[str | Exception]:
            room = self.context - max(map(len, rows)) if self.context else self.max_tokens
            ids = self._generate(rows, min(self.max_tokens, room)).sequences
            return list(
                map(self._text, ids[:, 1 if self.model.config.is_encoder_decoder else len(rows[-1]) :].tolist())
            )

        return self._in_batches(questions, answers, self.max_tokens)

    def weigh(self, questions: Sequence[str]) -> list[Odds | Exception]:
        def answers(rows: list[list[int]]) -> list[Odds | Exception]:
            chances = self._generate(rows, 1, output_logits=True).logits[0].float().softmax(1)
            top = chances.topk(min(TOP_TOKENS, chances.shape[1]))
            return [
                [(self.tokenizer.decode([token]), chance) for token, chance in zip(*row, strict=True)]
                for row in zip(top.indices.tolist(), top.values.tolist(), strict=True)
            ]

        return self._in_batches(questions, answers, 1)

    def _in_batches(
        self, questions: Sequence[str], answers: Callable[[list[list[int]]], list[T | Exception]], new_tokens: int
    ) -> list[T | Exception]:
        """Each distinct question is asked once, with others of a like length. None is ever cut to fit."""
        ids = {question: self._ids(question) for question in questions}
        found: dict[str, T | Exception] = {
            question: UsageError(f"The question has {len(row)} tokens, which fill the judge's {self.context}.")
            for question, row in ids.items()
            if self.context and len(row) >= self.context
        }
        waiting = sorted((question for question in ids if question not in found), key=lambda x: len(ids[x]))
        # One that is near the end of the context goes alone, or it would leave the others less room to answer.
        roomy = [x for x in waiting if not self.context or len(ids[x]) + new_tokens <= self.context]
        batches = [roomy[i : i + self.batch_size] for i in range(0, len(roomy), self.batch_size)]
        for batch in batches + [[question] for question in waiting[len(roomy) :]]:
            found |= zip(batch, answers([ids[question] for question in batch]), strict=True)
        return [found[question] for question in questions]

    def _ids(self, question: str) -> list[int]:
        text = self._control_starts.sub(r"\g<0> ", question)
        if self.tokenizer.chat_template and not self.model.config.is_encoder_decoder:
            return self.template.render([{"role": "user", "content": text}], cue=True, tokenize=True)
        return self.tokenizer.encode(
            text if self.model.config.is_encoder_decoder else f"{text}\nAnswer:", verbose=False
        )

    @torch.no_grad()
    def _generate(self, rows: list[list[int]], new_tokens: int, **options: Any) -> Any:
        side = "right" if self.model.config.is_encoder_decoder else "left"
        ids, mask = (x.to(self.model.device) for x in padded(rows, side))
        options |= {"do_sample": False, "num_beams": 1, "max_new_tokens": new_tokens, "return_dict_in_generate": True}
        options |= {"eos_token_id": self.stops, "pad_token_id": self.stops[0]} if self.stops else {}
        return self.model.generate(input_ids=ids, attention_mask=mask.long(), **options)

    def _text(self, ids: list[int]) -> str | Exception:
        end = next((place for place, token in enumerate(ids) if token in self.stops), None)
        return Unreadable(CUT_OFF) if end is None else self.tokenizer.decode(ids[:end])
