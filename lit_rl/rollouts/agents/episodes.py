"""An agent's episode as one row: its calls in the order of their answers, each token with its sequence's number.

So advantages, KL and losses see one episode however it was divided. Only the model takes the sequences apart.
"""

from dataclasses import dataclass, field
from typing import Any

from lit_rl.rollouts.agents.exchanges import Call
from lit_rl.rollouts.episodes import Episode, Turn, identity
from lit_rl.rollouts.observations import Outcome
from lit_rl.sampling.turn_stream import Sampled
from lit_rl.terminal import as_text
from lit_rl.text.media import pictures_in
from lit_rl.text.messages import Message
from lit_rl.types import Opening, Prompt, Sample


@dataclass
class AgentEpisode(Episode):
    """Its `prompt` is the row's, and its `prompt_ids` become those of the first call that is answered.

    Args:
        sequences: All the tokens of each sequence.
        openings: What each of them began with.
        sequence_of: For each of `ids`, the sequence that it belongs to.
        log_probs: Of the actions.
        sampled: The sampler's answer to each call.
        error: What the agent did wrong, if anything.
        arrived: How many requests have gone to the sampler, of which some may be `under_way`.
    """

    calls: list[Call] = field(default_factory=list)
    sequences: list[list[int]] = field(default_factory=list)
    openings: list[Opening] = field(default_factory=list)
    sequence_of: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    sampled: list[Sampled] = field(default_factory=list)
    error: str | None = None
    arrived: int = 0
    under_way: int = 0
    over: bool = False

    def cost(self, prompt_ids: list[int]) -> int:
        """How many tokens a call with this prompt would add before its reply."""
        return len(prompt_ids) - self._continued(prompt_ids)[1] if self.calls else 0

    def add(self, call: Call) -> None:
        self.lay_out(call.opening, call.prompt_ids, call.ids, call.log_probs)
        self.calls.append(call)
        self.turns.append(Turn(call.reply, len(self.ids) - 1, Outcome(finished=call.finished)))

    def lay_out(self, opening: Opening, prompt_ids: list[int], ids: list[int], log_probs: list[float]) -> None:
        """Extend the sequence that this prompt starts with, or else begin another."""
        if not self.sequences:
            self.prompt_ids, self.sequences = prompt_ids, [prompt_ids]
        number, known = self._continued(prompt_ids)
        self.append(prompt_ids[known:])
        self.append(ids, len(self.turns))
        self.sequences[number : number + 1] = [prompt_ids + ids]
        self.openings += [opening] * (number == len(self.openings))
        self.sequence_of += [number] * (len(self.ids) - len(self.sequence_of))
        self.log_probs += log_probs

    def _continued(self, prompt_ids: list[int]) -> tuple[int, int]:
        """The number and the present length of the sequence that a reply to this prompt belongs to."""
        starts = [(number, len(ids)) for number, ids in enumerate(self.sequences) if prompt_ids[: len(ids)] == ids]
        return max(starts, key=lambda start: start[1], default=(len(self.sequences), 0))

    @property
    def failure(self) -> str | None:
        return self.error

    @property
    def finished(self) -> bool:
        return not self.error and self.calls[-1].finished

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return self.calls[-1].request.tools if self.calls else []

    @property
    def completion(self) -> str | list[Message]:
        """For a plain row the last reply. For a chat, all replies with what the agent sent between them."""
        if not self.is_chat:
            return self.turns[-1].text
        first, *later = self.calls
        return [first.reply.message, *(message for call in later for message in (*call.added, call.reply.message))]

    @property
    def heard(self) -> list[Prompt]:
        return [call.added for call in self.calls]

    @property
    def pictures(self) -> list[Any]:
        """The row's, and then the others that the agent sent, each once however often it was sent."""
        own = pictures_in(self.prompt)
        return own + [picture for picture in dict.fromkeys(super().pictures) if picture not in own]

    @property
    def text(self) -> str:
        later = (f"{as_text(call.added)}\n{call.reply.written}" for call in self.calls[1:])
        return "\n".join([*(turn.text for turn in self.turns[:1]), *later])

    def describe(self) -> Sample:
        sample: Sample = {"prompt": self.prompt, "response": self.text, "finished": self.finished}
        sample |= {"length": len(self.log_probs)} | identity(self.origin, self.columns)
        sample["turns"] = [
            {"sent": call.added, "reply": turn.text, "sequence": self.sequence_of[turn.end]}
            | {"observation": "", "reward": None}
            for call, turn in zip(self.calls, self.turns, strict=True)
        ]
        sample["messages"] = [message for call in self.calls[-1:] for message in (*call.request.messages, call.message)]
        sample |= {"sequences": len(self.sequences), "divided": len(self.sequences) > 1, "failed": bool(self.error)}
        sample["tool_calls"] = sum(len(call.message.get("tool_calls", ())) for call in self.calls)
        optional = {"tools": self.schemas, "figures": self.figures, "failure": self.error}
        return sample | {name: value for name, value in optional.items() if value}
