"""One episode's tokens and text. Tokens are only ever appended, so what is trained is exactly what was sampled."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lit_rl.rollouts.observations import Outcome
from lit_rl.sampling.constraints import Stops
from lit_rl.sampling.turn_stream import Sampled
from lit_rl.terminal import as_text
from lit_rl.text.media import pictures_in
from lit_rl.text.messages import Message
from lit_rl.text.replies import CLOSE, OPEN, ParsedReply, read_reply
from lit_rl.types import Prompt, Sample

if TYPE_CHECKING:  # Single responses need none of its code.
    from lit_rl.rollouts.environments import World


@dataclass
class Turn:
    """One turn of the model, and what followed it.

    Args:
        end: The place of its last token in the episode.
        sampled: Its log-probs and states. Single responses leave theirs in their batch's tensors.
    """

    reply: ParsedReply
    end: int
    outcome: Outcome = field(default_factory=Outcome)
    sampled: Sampled | None = None

    @property
    def text(self) -> str:
        return self.reply.written


@dataclass
class Episode:
    """A prompt and all that followed it. Without a `world` it is a single response.

    Args:
        group: The numbers that seed its group.
        marked_prompt: If `reset` added to the prompt, the form to tokenise, whose additions are `Codec.literal`.
        budget: The most tokens that may follow the prompt.
        ids: The tokens after the prompt.
        turn_of: For each of them, the turn that sampled it, or −1 for a token of an observation.
        figures: What the rewards logged about it, besides their scores.
        final_reward: What its environment's `get_reward` gave.
    """

    prompt: Prompt
    prompt_ids: list[int]
    columns: dict[str, Any]
    origin: str
    group: tuple[int, ...] = ()
    world: "World | None" = None
    marked_prompt: Prompt | None = None
    budget: int = 2**31
    ids: list[int] = field(default_factory=list)
    turn_of: list[int] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    final_reward: float | None = None

    @property
    def failure(self) -> str | None:
        return self.turns[-1].outcome.failure

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """Those of the tools that it can call."""
        return self.world.stock.schemas if self.world else []

    @property
    def finished(self) -> bool:
        return self.turns[-1].outcome.finished

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)

    @property
    def continues_text(self) -> bool:
        """Whether the next reply goes on from text that is already there, rather than opening a message."""
        return not self.is_chat if self.turns else continues_text(self.prompt)

    @property
    def start(self) -> str | None:
        """What is already written of the next reply's message. None in plain text."""
        return "" if self.turns and self.is_chat else start_of(self.prompt)

    @property
    def room(self) -> int:
        return self.budget - len(self.ids)

    @property
    def template_columns(self) -> dict[str, Any]:
        """The row's columns as the chat template needs them, with the tools that this episode can call."""
        return self.columns | ({"tools": self.schemas} if self.schemas else {})

    def append(self, ids: list[int], turn: int = -1) -> None:
        self.ids += ids
        self.turn_of += [turn] * len(ids)

    def add_reply(self, ids: list[int], stopped: bool, stops: Stops, min_tokens: int) -> Turn:
        """Read and append what was sampled. Unless a world then answers, the episode is over."""
        text, context = stops.text(ids, stopped, self.continues_text, min_tokens), self.prompt_ids + self.ids
        reply = read_reply(stops.codec.tokenizer, text, ids, context, self.start, self.schemas, stopped)
        self.append(ids, len(self.turns))
        self.turns.append(Turn(reply, len(self.ids) - 1, Outcome(over=True, finished=stopped)))
        return self.turns[-1]

    @property
    def completion(self) -> str | list[Message]:
        """All that followed the prompt, up to the model's last reply, as rewards see it."""
        *earlier, last = self.turns
        if not self.is_chat:
            return "".join(turn.text + str(turn.outcome.observation) for turn in earlier) + last.text
        steps: list[Any] = [[turn.reply.message, *turn.outcome.observation] for turn in earlier]
        return [*(message for step in steps for message in step), last.reply.message]

    @property
    def heard(self) -> list[Prompt]:
        """What the model was given before each of its replies."""
        return [self.prompt, *(turn.outcome.observation for turn in self.turns[:-1])]

    @property
    def pictures(self) -> list[Any]:
        """The `Picture`s that the model was shown, in order."""
        return [picture for messages in self.heard for picture in pictures_in(messages)]

    @property
    def text(self) -> str:
        """The whole completion as one string."""
        if not self.is_chat:
            return str(self.completion)
        earlier = [f"{turn.text}\n{as_text(turn.outcome.observation)}\n" for turn in self.turns[:-1]]
        return "".join(earlier) + self.turns[-1].text

    @property
    def messages(self) -> list[Message]:
        """A chat's completion as data to train on: each reply also has what its prompt wrote of it."""
        messages: list[Any] = []
        for number, turn in enumerate(self.turns):
            message = turn.reply.message
            content = ("" if number else start_of(self.prompt)) + message["content"]
            if turn.reply.opened and CLOSE in content and not content.lstrip().startswith(OPEN):
                content = f"{OPEN}\n{content}"
            messages += [
                message | {"content": content},
                *(turn.outcome.observation if turn is not self.turns[-1] else ()),
            ]
        return messages

    def describe(self) -> Sample:
        """What is logged of it, apart from its scores."""
        sample: Sample = {"prompt": self.prompt, "response": self.text, "finished": self.finished}
        sample |= {"length": sum(turn >= 0 for turn in self.turn_of)} | identity(self.origin, self.columns)
        if self.figures:
            sample["figures"] = self.figures
        if self.is_chat and (messages := self.messages) != [{"role": "assistant", "content": self.text}]:
            sample["messages"] = messages
        if (self.is_chat or len(self.turns) == 1) and (last := self.turns[-1].reply).opened and not last.said:
            sample["only_thought"] = True  # The prompt opened it and it never ended, so the text does not show that.
        if self.world is not None:
            sample["turns"] = [
                {"reply": turn.text, "observation": turn.outcome.observation, "reward": turn.outcome.reward}
                for turn in self.turns
            ]
            if (sampled := self.turns[-1].sampled) and not sampled.finished:
                sample["cut_off"] = True
            sample["cut_observations"] = sum(turn.outcome.cut for turn in self.turns)
            sample |= {"failed": bool(self.failure)} | ({"failure": self.failure} if self.failure else {})
        if self.schemas:
            sample["tools"] = self.schemas
            sample["tool_calls"] = sum(len(turn.reply.calls) for turn in self.turns)
            errors = [error for turn in self.turns for error in turn.outcome.tool_errors]
            sample |= {"tool_errors": len(errors)} | ({"tool_error": errors[0]} if errors else {})
        return sample


def continues_text(prompt: Any) -> bool:
    """Whether the first reply to this prompt goes on from its text, rather than opening a message."""
    return isinstance(prompt, str) or prompt[-1]["role"] == "assistant"


def start_of(prompt: Any) -> Any:
    """What a chat has already written of its first reply. None for a plain prompt."""
    return None if isinstance(prompt, str) else prompt[-1]["content"] if continues_text(prompt) else ""


def identity(origin: str, columns: dict[str, Any]) -> Sample:
    """Which row a sample is of. An origin ends with the row's number, or with its line in a text file."""
    number = origin.rpartition(" ")[2]
    return {"origin": origin, "row": int(number) if number.isdecimal() else None, "columns": columns}
