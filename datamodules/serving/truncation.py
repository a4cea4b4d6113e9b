"""Fitting token ids into a limit."""

from collections.abc import Collection
from typing import NamedTuple


class Fitted(NamedTuple):
    """A prompt, and for each continuation its ids and which of them are trained on."""

    prompt: list[int]
    completions: list[list[int]]
    masks: list[list[bool]]
    cut: bool


def frame(prompt: list[int], special: Collection[int], closes: bool) -> tuple[list[int], list[int], list[int]]:
    """Split off an opening BOS and, if the prompt is an encoder's, a closing EOS. A cut keeps both."""
    end = len(prompt) - (closes and prompt[-1] in special)
    start = int(end > 0 and prompt[0] in special)
    return prompt[:start], prompt[start:end], prompt[end:]


def cut_prompt(prompt: list[int], limit: int | None, side: str, special: Collection[int], closes: bool) -> list[int]:
    if limit is None or len(prompt) <= limit:
        return prompt
    opening, body, closing = frame(prompt, special, closes)
    room = limit - len(opening) - len(closing)
    if room <= 0:
        return prompt[-limit:] if side == "left" else prompt[:limit]
    return opening + (body[-room:] if side == "left" else body[:room]) + closing


def fit(
    context: list[list[int]],
    replies: list[list[int]],
    limit: int | None,
    side: str,
    special: Collection[int],
    closes: bool,
) -> Fitted | None:
    """Fit a dialogue, or give None where nothing worth training on would be left.

    `context` alternates prompt, output, ..., prompt. Each of `replies` is a possible last output, and all
    keep the same context. A cut from the left never touches a reply, unless there is no prompt to cut.
    """
    opening, first, closing = frame(context[0], special, closes)
    ids = first + [token for part in context[1:] for token in part]
    trained = [False] * len(first) + [i % 2 == 0 for i, part in enumerate(context[1:]) for _ in part]
    room = None if limit is None else limit - len(opening) - len(closing)
    excess = 0 if room is None else max(len(ids) + max(map(len, replies)) - room, 0)

    if room is not None and excess and side == "right":
        replies = [reply[: max(room - len(ids), 0)] for reply in replies]
        ids, trained = ids[: max(room, 0)], trained[: max(room, 0)]
    elif room is not None and excess and not ids and len(replies) == 1:
        replies = [replies[0][excess:]]
    elif excess:
        if excess > len(ids) - (not opening and not closing):
            return None
        ids, trained = ids[excess:], trained[excess:]
        # An output that has lost its prompt is only context, so the row still opens with a prompt.
        orphaned = trained.index(False) if False in trained else len(trained)
        trained[:orphaned] = [False] * orphaned

    start = trained.index(True) if True in trained else len(trained)
    masks = [trained[start:] + [True] * len(reply) for reply in replies]
    if not all(map(any, masks)):
        return None
    return Fitted(opening + ids[:start] + closing, [ids[start:] + reply for reply in replies], masks, excess > 0)
