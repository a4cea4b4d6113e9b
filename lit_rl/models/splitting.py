"""Takes apart the rows that hold several sequences, as an agent's episodes may."""

from collections import defaultdict

import torch
from torch import Tensor

from lit_rl.types import Sequences, padded


def one_sequence_per_row(rows: Sequences) -> tuple[Sequences, Tensor]:
    """A row for each sequence, whose prompt is all before its first action.

    Also `[M]`: for each action of `rows` in turn, its place among the actions of the new rows.
    """
    assert rows.sequence is not None
    prompts, completions, masks, places, count = [], [], [], list[int](), 0
    tokens = torch.stack([rows.completion_ids, rows.mask, rows.sequence], 2).tolist()
    for prompt, row, length in zip(rows.prompt_lists(), tokens, rows.present.sum(1).tolist(), strict=True):
        ids, actions = defaultdict(list, {0: prompt}), defaultdict[int, dict[int, int]](dict)
        for token, is_action, number in row[:length]:
            if is_action:
                actions[number][len(ids[number])], count = count, count + 1
            ids[number].append(token)
        for number, own in actions.items():
            first, end = min(own), max(own) + 1
            prompts.append(ids[number][:first])
            completions.append(ids[number][first:end])
            masks.append([place in own for place in range(first, end)])
            places += own.values()
    prompt_ids, prompt_mask = padded(prompts, "left")
    completion_ids, mask = padded(completions)[0], padded(masks)[0].bool()
    apart = Sequences(prompt_ids=prompt_ids, prompt_mask=prompt_mask, completion_ids=completion_ids, mask=mask)
    return apart.to(rows.mask.device), torch.tensor(places, device=rows.mask.device).argsort()
