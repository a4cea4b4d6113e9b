"""`lit-rl preview`: the rows as the model will see them, and one rollout. Nothing is trained or written."""

from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch.cli import LightningArgumentParser
from rich.text import Text

from lit_rl.algorithms import OnlineAlgorithm
from lit_rl.cli.app import App
from lit_rl.cli.drawing import decoded, show_pictures
from lit_rl.cli.trivial_replies import show_trivial_replies
from lit_rl.datamodules.serving.loader import Loader, Position
from lit_rl.datamodules.serving.store import Split
from lit_rl.datamodules.serving.views import Record
from lit_rl.errors import require_at_least
from lit_rl.models.splitting import one_sequence_per_row
from lit_rl.terminal import response_of, show, show_table, visible
from lit_rl.training.metrics import flat_groups
from lit_rl.types import Prompts


class Preview(App):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--rows", type=int, default=3, help="How many training rows to show.")

    def run(self) -> None:
        require_at_least(0, rows=self.config["rows"])
        module, data = self.model, self.datamodule
        data.prepare_for(module, "fit")
        module.adopt(data.findings, "fit")
        train = data.splits["train"][""]
        show("Training rows, as the model sees them. Trained tokens are in ⟦brackets⟧.")
        for i in range(min(self.config["rows"], len(train.records))):
            _show_record(train.records[i], module.tokenizer)
        seen = set(map(_identity, train.records))
        rows = [
            _describe(f"{kind} {name}".strip(), split, None if split is train else seen)
            for kind, parts in data.splits.items()
            for name, split in parts.items()
        ]
        show_table("\nData", ["Split", "Rows", "Tokens: least, median, 95%, most", "Cut", "Dropped", "In train"], rows)
        if module.view == "prompts":
            loader = Loader(train, data.batch_size, 0, 1, seed=data.seed if data.shuffle else None, position=Position)
            module.to(self.trainer.strategy.root_device)
            _show_rollout(module, cast(Prompts, next(iter(loader)).to(module.device).prompts))


def _sequences(record: Record) -> list[list[tuple[int, bool]]]:
    """Each sequence that a record puts through the model: its ids, and whether each is trained on."""
    if "ids" not in record:
        return [[(token, False) for token in ids] for ids in record.get("texts") or [record["sample_ids"]]]
    if "sequences" in record:
        return [tokens for side in _sides(record) for tokens in side]
    return [
        [(token, False) for token in part["ids"]] + list(zip(ids, mask, strict=True))
        for part in (*record.get("earlier", ()), record)
        for ids, mask in zip(part["completions"], part["masks"], strict=True)
    ]


def _sides(record: Record) -> list[list[list[tuple[int, bool]]]]:
    """The sequences of each side, in a pair of trajectories that takes more than two."""
    sides = []
    for tokens in map(zip, record["completions"], record["masks"], record["sequences"]):
        sides.append([
            [(token, False) for token in record["ids"] if not number] + [(token, trained) for token, trained, _ in run]
            for number, run in groupby(tokens, lambda token: token[2])
        ])  # fmt: skip
    return sides


def _identity(record: Record) -> int:
    return hash(tuple(map(tuple, _sequences(record))))


def _show_record(record: Record, tokenizer: Any) -> None:
    sequences, scores = _sequences(record), record.get("scores", ())
    chosen = len(_sides(record)[0]) if "sequences" in record else 1
    for number, tokens in enumerate(sequences):
        notes = [f"{len(tokens)} tokens"]
        if record["cut"]:
            notes.append("cut")
        if "earlier" in record:
            notes.append(f"sequence {number + 1} of {len(sequences)}")
        is_pair = len(sequences) > 1 and "earlier" not in record
        notes += [("chosen", "rejected")[number >= chosen]] if is_pair else [f"score {x:g}" for x in scores]
        text = Text().append(f"\n{visible(record['origin'])} ({', '.join(notes)})\n", "bold")
        for trained, run in groupby(tokens, lambda token: token[1]):
            part = visible(decoded((token for token, _ in run), tokenizer))
            text.append(f"⟦{part}⟧" if trained else part, "green" if trained else None)
        show(text)
        show_pictures([token for token, _ in tokens])


def _describe(name: str, split: Split, training_rows: set[int] | None) -> list[Any]:
    lengths = np.fromiter((max(map(len, _sequences(record))) for record in split.records), int)
    dropped = [f"{count}: {reason} (first at {origin})" for reason, (count, origin) in split.summary.dropped.items()]
    shared = "" if training_rows is None else sum(_identity(record) in training_rows for record in split.records)
    spread = ", ".join(f"{length:.0f}" for length in np.percentile(lengths, [0, 50, 95, 100]))
    return [name, split.summary.rows, spread, split.summary.cut, "\n".join(dropped) or 0, shared]


@torch.no_grad()
def _show_rollout(module: OnlineAlgorithm, prompts: Prompts) -> None:
    rollout = module.rollout(prompts)
    names = list(rollout.samples[0]["rewards"])
    rows = [
        [sample["prompt"], response_of(sample), "yes" if sample["finished"] else "no", sample["reward"]]
        + [sample["rewards"][name] for name in names]
        for sample in rollout.samples
    ]
    show_table("\nOne rollout", ["Prompt", "Response", "Finished", "Reward", *names], rows)
    if module.source.rules.interactive:
        first = rollout.select(slice(1)).trimmed()
        apart = first if first.sequence is None else one_sequence_per_row(first)[0]
        *earlier, record = (
            {"ids": row.prompt_lists()[0], "completions": row.completion_ids.tolist(), "masks": row.mask.tolist()}
            for row in apart.split(1)
        )
        record |= {"earlier": earlier} if earlier else {}
        show("The first episode, as the model saw it:")
        _show_record(record | {"origin": first.samples[0]["origin"], "cut": False}, module.tokenizer)
    if rollout.group_size > 1:
        flat = flat_groups(rollout.rewards, rollout.scored, rollout.group_size)
        show(f"{int(flat.sum())} of {len(flat)} groups have equal rewards, and so teach nothing.")
    show_trivial_replies(module, rollout)


def run(command: str, args: list[str]) -> None:
    Preview(command, args)
