"""A prompt that only the teacher sees, such as instructions, examples or a row's answer."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from lit_rl.errors import require
from lit_rl.models.policy import Policy
from lit_rl.rollouts.contents import Content, joined
from lit_rl.text.codec import Codec
from lit_rl.types import Prompt, Rollout, padded

_FIELD = re.compile(r"\{\{|\}\}|\{(\w+)\}")


@dataclass
class TeacherPrompt:
    """A text whose fields are `{prompt}` and the row's columns.

    With `{prompt}` it replaces a plain prompt, or a chat's last user message. Without, it goes before a plain
    prompt, or at the start of a chat's system message.
    """

    template: str

    def ids(
        self, teacher: Policy, codec: Codec, prompt: Prompt, columns: Mapping[str, Any], following: int
    ) -> list[int]:
        """One row's prompt as the teacher reads it, which must leave room for the `following` tokens."""
        ids = codec.prompt_ids(self._applied(prompt, columns), columns)
        require(
            not teacher.overflows(len(ids), following),
            f"With teacher_prompt the prompt has {len(ids)} tokens, and with {following} more it overflows the "
            f"teacher's context of {teacher.context}. Shorten it, or lower max_new_tokens or max_episode_tokens.",
        )
        return ids

    def before(self, rows: Rollout, teacher: Policy, codec: Codec) -> Rollout:
        """The same episodes after the teacher's prompts."""
        if rows.openings is not None:
            return self._before_each_sequence(rows, teacher, codec)
        prompts = []
        given = rows.marked_prompts or [sample["prompt"] for sample in rows.samples]
        for sample, prompt, length in zip(rows.samples, given, rows.present.sum(1).tolist(), strict=True):
            tools = {"tools": sample["tools"]} if "tools" in sample else {}
            prompts.append(self.ids(teacher, codec, prompt, sample["columns"] | tools, length))
        ids, mask = padded(prompts, "left")
        return replace(rows, prompt_ids=ids.to(rows.mask.device), prompt_mask=mask.to(rows.mask.device))

    def _before_each_sequence(self, rows: Rollout, teacher: Policy, codec: Codec) -> Rollout:
        """An agent's sequences each open with a chat of their own, which the teacher reads with its prompt."""
        assert rows.openings is not None and rows.sequence is not None
        tokens, prompts, rests = torch.stack([rows.completion_ids, rows.mask, rows.sequence], 2).tolist(), [], []
        for i, (prompt, length) in enumerate(zip(rows.prompt_lists(), rows.present.sum(1).tolist(), strict=True)):
            old, new = [*([token, 0, 0] for token in prompt), *tokens[i][:length]], list[list[int]]()
            sizes, seen = Counter(number for *_, number in old), Counter[int]()
            for token, is_action, number in old:
                opening = rows.openings[i][number]
                if not seen[number]:
                    columns, following = rows.samples[i]["columns"] | opening.columns, sizes[number] - opening.length
                    new += [[x, 0, number] for x in self.ids(teacher, codec, opening.prompt, columns, following)]
                seen[number] += 1
                new += [[token, is_action, number]] * (seen[number] > opening.length)
            first = next(place for place, (_, is_action, _) in enumerate(new) if is_action)
            prompts.append([token for token, *_ in new[:first]])
            rests.append(torch.tensor(new[first:]))
        (ids, real), (rest, mask, sequence) = padded(prompts, "left"), pad_sequence(rests, batch_first=True).unbind(2)
        changed = replace(rows, prompt_ids=ids, prompt_mask=real, completion_ids=rest, mask=mask > 0, sequence=sequence)
        return changed.to(rows.mask.device)

    def _applied(self, prompt: Any, columns: Mapping[str, Any]) -> Prompt:
        wraps = "prompt" in _FIELD.findall(self.template)
        if isinstance(prompt, str):
            return joined(self._filled(columns, prompt), "" if wraps else prompt)
        if wraps:
            last = max((i for i, message in enumerate(prompt) if message["role"] == "user"), default=None)
            require(last is not None, "teacher_prompt has {prompt}, but the chat has no user message. Remove it.")
            return [
                m | {"content": self._filled(columns, m["content"])} if i == last else m for i, m in enumerate(prompt)
            ]
        system = [message["content"] for message in prompt[:1] if message["role"] == "system"]
        return [
            {"role": "system", "content": joined(self._filled(columns), *["\n\n"] * len(system), *system)},
            *prompt[len(system) :],
        ]

    def _filled(self, columns: Mapping[str, Any], prompt: Content = "") -> Content:
        """The prompt's pictures stay in their places."""
        values = {**columns, "prompt": prompt}

        def value(field: re.Match[str]) -> Content:
            require(
                field[1] is None or values.get(field[1]) is not None,
                f"teacher_prompt has the field {field[0]}, but the row has no `{field[1]}`. Give every row that "
                "column, or write {{ and }} for plain braces.",
            )
            return field[0][0] if field[1] is None else prompt if field[1] == "prompt" else str(values[field[1]])

        (first, *between), filled = _FIELD.split(self.template)[::2], map(value, _FIELD.finditer(self.template))
        return joined(first, *(piece for pair in zip(filled, between, strict=True) for piece in pair))
