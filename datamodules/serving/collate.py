"""Left-padding collators: records to the batch that an algorithm receives."""

from collections.abc import Collection, Sequence

import torch

from lit_rl.datamodules.serving.views import Record
from lit_rl.types import Batch, Prompts, Sequences, Texts, padded


def collate(records: Sequence[Record], index: Sequence[int], columns: Collection[str]) -> Batch:
    """`index` seeds each record's samples. Rewards get all of `columns`, None where a row lacks one."""
    dialogues = [r | part for r in records if "ids" in r for part in (*r.get("earlier", ()), r)]
    texts = [record for record in records if "texts" in record]
    choices = [
        {"ids": r["sample_ids"], "completions": r["choices"], "masks": [[True] * len(c) for c in r["choices"]]}
        | {"pictures": r.get("pictures", ())}
        for r in records
        if "choices" in r
    ]
    return Batch(
        prompts=_prompts(records, index, columns) if records and "sample_ids" in records[0] else None,
        rows=_sequences(dialogues) if dialogues else _texts(texts) if texts else None,
        choices=_sequences(choices) if choices else None,
    )


def _flat(records: Sequence[Record], key: str) -> list:
    return [item for record in records for item in record[key]]


def _pictures(records: Sequence[Record]) -> list[tuple] | None:
    rows = [tuple(record.get("pictures", ())) for record in records]
    return rows if any(rows) else None


def _prompts(records: Sequence[Record], index: Sequence[int], columns: Collection[str]) -> Prompts:
    ids, mask = padded([record["sample_ids"] for record in records], "left")
    return Prompts(
        prompt_ids=ids,
        prompt_mask=mask,
        pictures=_pictures(records),
        prompts=[record["prompt"] for record in records],
        columns=[dict.fromkeys(columns) | record["columns"] for record in records],
        origins=[record["origin"] for record in records],
        index=torch.tensor(index),
    )


def _sequences(records: Sequence[Record]) -> Sequences:
    ids, mask = padded([record["ids"] for record in records for _ in record["completions"]], "left")
    numbers = [row for record in records for row in record.get("sequences") or [[]] * len(record["completions"])]
    completions = _flat(records, "completions")
    numbers = [row or [0] * len(own) for row, own in zip(numbers, completions, strict=True)] if any(numbers) else []
    return Sequences(
        prompt_ids=ids,
        prompt_mask=mask,
        pictures=_pictures([record for record in records for _ in record["completions"]]),
        completion_ids=padded(completions)[0],
        sequence=padded(numbers)[0] if numbers else None,
        mask=padded(_flat(records, "masks"))[0].bool(),
        group_size=len(records[0]["completions"]),
        extras={"scores": torch.tensor(_flat(records, "scores"))} if "scores" in records[0] else {},
    )


def _texts(records: Sequence[Record]) -> Texts:
    ids, mask = padded(_flat(records, "texts"), "left")
    return Texts(
        prompt_ids=ids,
        prompt_mask=mask,
        pictures=_pictures([record for record in records for _ in record["texts"]]),
        prompts=[record["prompt"] for record in records for _ in record["texts"]],
        origins=[record["origin"] for record in records for _ in record["texts"]],
        replies=_flat(records, "replies"),
        group_size=len(records[0]["texts"]),
        extras={
            "prompt_types": padded(_flat(records, "types"), "left")[0],
            "scores": torch.tensor(_flat(records, "scores")),
        },
    )
