"""A pair whose sides are several turns each, as one row of tokens for each side.

A side is one sequence unless the template rewrites earlier turns. Its row then holds several, as an agent's episode
does, so that the loss still sees the whole side at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from lit_rl.text.codec import Codec, Dialogue
from lit_rl.text.example import Example

Record = dict[str, Any]
Fit = Callable[[Dialogue, list[list[int]]], Record]  # cuts a context and each of its continuations to the limits


class Stretch(NamedTuple):
    """One sequence: its prompt, all that follows, and which of those tokens the assistant wrote."""

    prompt: list[int]
    ids: list[int]
    mask: list[bool]


def trajectory_pair(example: Example, codec: Codec, stop: bool, fit: Fit) -> Record:
    """Both sides keep the same prompt. `sequences` has the number of the sequence that each token belongs to."""
    sides = [_stretches(side, codec, stop) for side in example.sides()]
    prompt = sides[0][0].prompt
    heads = {place: side.pop(0) for place, side in enumerate(sides) if side[0].prompt == prompt}
    shared = fit([prompt], [head.ids for head in heads.values()])
    kept, cut = dict(zip(heads, shared["completions"], strict=True)), shared["cut"]
    rows = []
    for place, later in enumerate(sides):
        tokens = _marked(kept[place], heads[place].mask, 0) if place in heads else []
        for number, stretch in enumerate(later, 1):
            own = fit([stretch.prompt], [stretch.ids])
            tokens += _marked(own["ids"] + own["completions"][0], [False] * len(own["ids"]) + stretch.mask, number)
            cut |= own["cut"]
        rows.append(map(list, zip(*tokens, strict=True)))
    completions, masks, sequences = map(list, zip(*rows, strict=True))
    record = {"ids": shared["ids"], "completions": completions, "masks": masks, "cut": cut}
    return record | ({"sequences": sequences} if any(map(any, sequences)) else {})


def _marked(ids: list[int], mask: list[bool], sequence: int) -> list[tuple[int, bool, int]]:
    return [(token, trained, sequence) for token, trained in zip(ids, mask, strict=False)]  # `ids` may have been cut.


def _stretches(side: Example, codec: Codec, stop: bool) -> list[Stretch]:
    """The sequences that train each of the side's own replies once, and none of the prompt's."""
    start = len(side.context)
    dialogues = codec.dialogues(side, stop, first=start)
    if not side.is_chat:
        dialogues = [[codec.prompt_ids(side.context), *dialogues[0][start:]]]
    return [
        Stretch(prompt, [t for part in parts for t in part], [i % 2 == 0 for i, part in enumerate(parts) for _ in part])
        for prompt, *parts in dialogues
    ]
