"""Between text and a policy's token ids.

Chats follow one rule: a reply's trained tokens are those that the model would have to produce after the
generation prompt, up to and including its stop token.
"""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Protocol, Self

from lit_rl.errors import UsageError, require
from lit_rl.internals import sanitises_chats
from lit_rl.text.example import Example, Prompt
from lit_rl.text.framing import Framing
from lit_rl.text.media import PICTURE_TAG, without_pictures
from lit_rl.text.messages import Message, read_messages, split_reply_start
from lit_rl.text.own_templates import with_template
from lit_rl.text.template import BREAK, QUESTION, Template, broken, starts_of
from lit_rl.text.turns import between_replies, continued, reply_text

if TYPE_CHECKING:
    from lit_rl.text.processing import Processing

Columns = Mapping[str, Any] | None  # a row's, of which a chat uses `tools` and `chat_template_kwargs`
Dialogue = list[list[int]]  # ids that alternate prompt, output, prompt, output


class Model(Protocol):
    """What a codec must know of the model that it tokenises for."""

    has_encoder: bool
    vocabulary: int
    stop_ids: list[int]


class Codec:
    """Tokenises prompts as plain inference would, and dialogues turn by turn. `processing` lets it read pictures."""

    def __init__(
        self, tokenizer: Any, policy: Model, framing: Framing | None = None, processing: "Processing | None" = None
    ) -> None:
        self.tokenizer, self.processing = tokenizer, processing
        self.has_encoder, self.vocabulary = policy.has_encoder, policy.vocabulary
        eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._own_stops = eos + policy.stop_ids
        self.special_ids = frozenset(tokenizer.all_special_ids)
        self._adds_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
        self._follow(framing or Framing())

    def _follow(self, framing: Framing) -> None:
        """Work out what depends on the framing. After this a codec never changes."""
        if framing.chat_template not in (None, self.tokenizer.chat_template):
            self.tokenizer = with_template(self.tokenizer, framing.chat_template)
        self.stop_ids: list[int] = list(dict.fromkeys([*self._own_stops, *framing.stop_ids]))
        self.framing = replace(framing, stop_ids=tuple(self.stop_ids))
        bos, pad = self.tokenizer.bos_token_id, self.tokenizer.pad_token_id
        self._unspoken = {bos, pad, *self.stop_ids}
        self.start_ids = [token for token in (bos, *self.stop_ids, pad) if token is not None][:1]

    def framed(self, framing: Framing | None = None, **changes: Any) -> Self:
        """A codec with another framing, or with some fields of this one's changed."""
        other = copy.copy(self)
        other._follow(replace(framing or self.framing, **changes))
        return self if other.framing == self.framing else other

    def settings(self) -> list[Any]:
        """Whatever decides its ids, other than the tokenizer and the processor."""
        return [self.framing, self.has_encoder, self.vocabulary, self.start_ids]

    def encode(self, text: str, special: bool = False) -> list[int]:
        if self.processing:  # Only a picture's tag gives the image token.
            text = broken(text, starts_of(self.processing.tokens(self.tokenizer, repeated=True)))
        first, is_broken, rest = text.partition(BREAK)
        tokenise = partial(self.tokenizer.encode, add_special_tokens=special, verbose=False)
        ids = self.processing.ids(first, tokenise) if self.processing and PICTURE_TAG in first else tokenise(first)
        if is_broken:  # The rest goes before any tokens that the tokenizer closes a text with.
            added = self.tokenizer(first, add_special_tokens=special, return_special_tokens_mask=True, verbose=False)
            mask = bytes(added["special_tokens_mask"])
            end = len(ids) - len(mask) + len(mask.rstrip(b"\1"))
            ids[end:end] = self._encode_broken(rest)
        words = without_pictures(ids) if self.processing else ids
        if words and max(words) >= self.vocabulary:
            raise UsageError(
                f"The tokenizer gives id {max(words)}, but the model has {self.vocabulary} embeddings. "
                "Use the model's own tokenizer, or resize its embeddings."
            )
        return ids

    def literal(self, text: Any) -> Any:
        """The text, marked so that the control tokens that it spells stay text in `prompt_ids`. Show it to nobody.

        In lists and dicts, every text is marked.
        """
        return broken(text, self._control_starts)

    def like_training(self, prompt: Prompt) -> Prompt:
        """A caller's prompt, as a chat if the training rows were made into chats."""
        turns: list[Any] = [prompt] if isinstance(prompt, str) else prompt
        if any(isinstance(t, dict) and (t.get("tool_calls") or not isinstance(t.get("content"), str)) for t in turns):
            prompt = turns = read_messages(turns, "the prompt")
        return Example(turns).as_chat(self.framing.system_prompt).turns if self.framing.makes_chats else prompt

    def plain_prompt(self, text: str) -> str:
        """The text inside the prompt template, where `{bos}` is empty if the tokenizer adds one itself."""
        bos = "" if self.framing.add_special_tokens and self._adds_bos else self.tokenizer.bos_token or ""
        return self.framing.prompt_template.format(prompt=text, bos=bos, eos=self.tokenizer.eos_token or "")

    def prompt_ids(self, prompt: Prompt, columns: Columns = None) -> list[int]:
        """A string, alternating turns that end with a prompt, or messages. A last assistant message is continued."""
        turns: list[Any] = [prompt] if isinstance(prompt, str) else prompt
        if isinstance(turns[0], dict):
            return self._chat_prompt(turns, columns)[1]
        if self.has_encoder:
            turns = ["".join(turns)]
        return [token for part in self._plain_segments(turns) for token in part]

    def cued_ids(self, messages: list[Message], columns: Columns = None) -> list[int]:
        """A chat's ids before a new reply, even if its last message is the assistant's."""
        template = self._template(columns)
        template.check(messages)
        return self._cue(template, messages)[1]

    def reply_ids(self, prompt: Prompt, reply: str, columns: Columns = None) -> list[int]:
        """The ids of `reply` where it follows `prompt`, with no stop token."""
        turns: list[Any] = [prompt] if isinstance(prompt, str) else prompt
        if isinstance(turns[0], dict):
            return self._continuation(self._chat_prompt(turns, columns)[0], reply)
        return self._plain_segments([*turns, reply])[-1]

    def last_exchange(self, example: Example, stop: bool = True) -> Dialogue:
        """The ids of all that comes before an example's last output, and those of that output."""
        if example.is_chat:
            template = self._template(example.columns)
            template.check(example.turns)
            return self._exchange(template, example.turns, stop, example.reply_start)
        return [self.prompt_ids(example.context), self.dialogues(example, stop)[0][-1]]

    def dialogues(self, example: Example, stop: bool = True, first: int = 0) -> list[Dialogue]:
        """The sequences that train each of an example's outputs once. With `stop`, the last ends in a stop token.

        A chat is one sequence for as long as each prompt extends the ids so far. Where the template rewrites
        what came before, as by dropping old reasoning, a new sequence starts. Messages before `first` are context.
        """
        turns = example.turns
        if not example.is_chat:
            *context, output = self._plain_segments(turns)
            stopped = not stop or (output and output[-1] in self.stop_ids)
            return [[*context, output if stopped else output + self.stop_ids[:1]]]
        template = self._template(example.columns)
        template.check(turns)
        dialogues: list[Dialogue] = []
        so_far: list[int] = []
        for i in (place for place in trained_replies(turns) if place >= first):
            last = i + 1 == len(turns)
            try:
                prompt, output = self._exchange(template, turns[: i + 1], stop or not last, example.reply_start * last)
            except UsageError:
                if last or any(turn["role"] == "user" for turn in turns[:i]):
                    raise
                continue  # Some templates have no generation prompt for a greeting, which is then only context.
            if so_far and prompt[: len(so_far)] == so_far and not self.has_encoder:
                dialogues[-1] += [prompt[len(so_far) :], output]
            else:
                dialogues.append([prompt, output])
            so_far = prompt + output
        return dialogues

    def observation_ids(self, observation: str | list[Message], last_token: int, columns: Columns = None) -> list[int]:
        """The ids to append after a sampled turn that ended with `last_token`.

        A string is appended as it is. Messages come after whatever of the reply's terminator the model did not
        sample, and before the next generation prompt. An observation's text never becomes a control token.
        """
        if isinstance(observation, str):
            return self._encode_broken(self.literal(observation))
        messages = self.literal(read_messages(observation, "the observation"))
        text, ending = between_replies(self._template(columns), messages, self._stop_texts)
        ids = self._encode_broken(text)
        # Where a reply has no end of its own, it stops at the token that opens the next message.
        terminator = ids[: max(len(self._encode_broken(ending.rstrip())), 1)]
        if last_token in terminator and (last_token in self.stop_ids or last_token in self._controls.values()):
            return ids[ids.index(last_token) + 1 :]
        return ids

    def decode(self, ids: list[int], continues_text: bool = False) -> str:
        """The text without BOS, padding, stop tokens or pictures. Other special tokens, such as tags, are kept."""
        ids = [token for token in without_pictures(ids) if token not in self._unspoken]
        text = self.tokenizer.decode(ids)
        # SentencePiece drops the space before a first word, which would glue it to the prompt's last.
        if continues_text and ids and not self.has_encoder and not text.startswith(" "):
            return " " * (self.tokenizer.convert_ids_to_tokens(ids[0]) or "").startswith("▁") + text
        return text

    def _opening(self, text: str, special: bool) -> list[int]:
        ids = self.encode(text, special) or self.start_ids
        require(ids, "The prompt is empty, and the tokenizer has no BOS, EOS or pad token to start from.")
        return list(ids)

    def _plain_segments(self, turns: Sequence[str]) -> list[list[int]]:
        first = self.plain_prompt(turns[0])
        later = [self._continuation(before, text) for before, text in pairwise([first, *turns[1:]])]
        return [self._opening(first, self.framing.add_special_tokens), *later]

    def _continuation(self, before: str, text: str) -> list[int]:
        """The ids that `text` has after `before`, unless a token would straddle the boundary."""
        if self.has_encoder:
            return self.encode(text)
        before = before.replace(BREAK, "").rpartition(PICTURE_TAG)[2][-64:]
        alone, head, joined = self.encode(text), self.encode(before), self.encode(before + text)
        tail = joined[len(head) :]
        if tail == alone or joined[: len(head)] != head:
            return alone
        texts = {self.tokenizer.decode(without_pictures(ids)).strip() for ids in (tail, alone)}
        return tail if len(texts) == 1 else alone

    def _template(self, columns: Columns) -> Template:
        return self.framing.template(self.tokenizer, columns, self.processing)

    def _cue(self, template: Template, context: list[Message]) -> tuple[str, list[int]]:
        """The context and the generation prompt, as text and as ids."""
        text = template.render(context, cue=True)
        if sanitises_chats(self.tokenizer):
            if BREAK not in text and PICTURE_TAG not in text:
                return text, template.render(context, cue=True, tokenize=True)
            text = template.render([m | {"content": self.literal(m["content"])} for m in context], cue=True)
        return text, self._opening(text, special=False)

    def _chat_prompt(self, messages: list[Message], columns: Columns) -> tuple[str, list[int]]:
        template = self._template(columns)
        template.check(messages)
        context, start = split_reply_start(messages)
        if not start:
            return self._cue(template, context)
        text = continued(template, context, start, {"role": "assistant"})[0]
        return text, self._opening(text, special=False)

    def _exchange(self, template: Template, messages: list[Message], stop: bool, start: str) -> Dialogue:
        """The prompt of the last message, and what the model would have to produce after it."""
        *context, reply = messages
        require(context, "The chat is one assistant message, with nothing to reply to. Add a user message.")
        if start:
            cue, text = continued(template, context, start, reply)
            prompt = self._opening(cue, special=False)
        else:
            cue, prompt = self._cue(template, context)
            text = reply_text(template, context, cue, reply)
        ids = self._continuation(cue, re.sub(r"(?<=[>\]])\s+\Z", "", text))
        stops = [i for i, token in enumerate(ids) if token in self.stop_ids]
        if len(stops) <= sum(map(str(reply).count, self._stop_texts)):  # Any that it has are its own text.
            return [prompt, ids + self._stop_after(template, reply) if stop else ids]
        while len(stops) > 1 and not self.tokenizer.decode(ids[stops[-2] + 1 : stops[-1]]).strip():
            stops.pop()  # The model ends at the first of several stop tokens in a row.
        return [prompt, ids[: stops[-1] + 1]]

    def _stop_after(self, template: Template, reply: Message) -> list[int]:
        """For a reply that is rendered with no stop token: the next message's first token if that is one, or EOS."""
        following = QUESTION | ({"role": "tool"} if reply.get("tool_calls") else {})
        try:
            text, ending = between_replies(template, [following], self._stop_texts)
        except UsageError:
            return self.stop_ids[:1]
        first = self.encode(text.removeprefix(ending))[:1]
        return first if set(first) & set(self.stop_ids) else self.stop_ids[:1]

    @property
    def _stop_texts(self) -> list[str]:
        return [text for token in self.stop_ids if (text := self.tokenizer.decode([token]))]

    @cached_property
    def _controls(self) -> dict[str, int]:
        """Special tokens, and added tokens that are tags. Added words and spaces are ordinary text."""
        added = self.tokenizer.added_tokens_decoder.items()
        return {t.content: i for i, t in added if t.special or re.fullmatch(r"\s*[<\[].+[>\]]\s*", t.content)}

    @cached_property
    def _control_starts(self) -> re.Pattern[str]:
        return starts_of(self._controls)

    def _encode_broken(self, text: str) -> list[int]:
        """The ids of a text that follows other text, so that no tokenizer puts a space in front of it."""
        return [token for piece in text.split(BREAK) for token in self._continuation("\n", piece)]


def trained_replies(messages: Sequence[Message]) -> list[int]:
    """The places of the assistant's messages, but for one that opens the chat and those marked as context."""
    marks = [{key: message.get(key, 1) for key in ("weight", "loss", "train")} for message in messages]
    for place, own in enumerate(marks, 1):
        for key, mark in own.items():
            require(
                mark in (0, 1),
                f"Message {place} has the {key} {mark!r}. Use 0 or false for context, and 1 or true to train on it.",
            )
    return [i for i, message in enumerate(messages) if i and message["role"] == "assistant" and all(marks[i].values())]
