"""Sampled responses as rows that the data module reads back as they were sampled."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lit_rl.cli.output import FORMULA
from lit_rl.datamodules.reading.layouts import forks
from lit_rl.datamodules.serving.cut_off import CUT_OFF, PAIR_CUT_OFF
from lit_rl.errors import require
from lit_rl.rollouts.episodes import continues_text
from lit_rl.text.media import IMAGE_COLUMNS
from lit_rl.types import Sample

TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")  # A chat reads differently without these.
REPLY_COLUMNS = ("messages", "conversations", "dialogue", "completion", "text", "chosen", "rejected")


def is_cut_off(sample: Sample) -> bool:
    """An episode may also be unfinished because it ran out of turns, after a reply that was whole."""
    has_world = "turns" in sample and "sequences" not in sample
    return bool(sample.get("cut_off")) if has_world else not sample.get("finished", True)


def episode_columns(sample: Sample) -> dict[str, Any]:
    """The prompt and all that followed it: `messages` with their `tools`, or in plain text a `dialogue`."""
    prompt = sample["prompt"]
    if "sequences" in sample:  # An agent's last chat
        return {name: sample[name] for name in ("messages", "tools") if name in sample}
    if isinstance(prompt, str):
        turns = sample.get("turns") or [{"reply": sample["response"], "observation": ""}]
        return {"dialogue": [prompt, *(turn[key] for turn in turns for key in ("reply", "observation"))][:-1]}
    replies = sample.get("messages") or [{"role": "assistant", "content": sample["response"]}]
    context = prompt[:-1] if continues_text(prompt) else prompt  # The first reply holds the start that it was given.
    return {"messages": [*context, *replies]} | ({"tools": sample["tools"]} if "tools" in sample else {})


def with_new_reply(row: dict[str, Any], sample: Sample, renames: Mapping[str, str], table: bool) -> dict[str, Any]:
    """The row with the sample in the place of its reply. What held or judged the old one gets the prefix `old_`."""
    names = {name.lower() for name in row}
    is_alpaca = "instruction" in names or {"input", "output"} <= names
    held = {*REPLY_COLUMNS, *(theirs.lower() for ours, theirs in renames.items() if ours in REPLY_COLUMNS)}
    held = names & (held | ({"output", "response"} if is_alpaca else set()))
    new, prompt = episode_columns(sample), sample["prompt"]
    if isinstance(prompt, str) and "turns" not in sample:
        exact = new if table else {}  # A table guards text that looks like a formula, but holds JSON as it is.
        has_reply = held or is_alpaca or names & {*IMAGE_COLUMNS}  # Its neighbours with images get `messages`.
        new = ({"prompt": prompt, "completion": sample["response"]} if has_reply else {}) | exact
    if is_cut_off(sample) or CUT_OFF in names:
        new[CUT_OFF] = is_cut_off(sample)
    displaced = held | ({"reward", "label"} if held else set())
    result = {}
    for name, value in row.items():
        if name.lower() in displaced or new.get(name.lower(), value) != value:
            name = f"old_{name}"
            while name in row:
                name = f"old_{name}"
        if name.lower() not in new:
            result[name] = value
    return result | new


def pairs(groups: list[list[Sample]], margin: float, table: bool) -> Iterator[dict[str, Any]]:
    """A prompt whose candidates all have nearly the same reward gives no pair."""
    for group in groups:
        ranked = sorted((sample for sample in group if sample["reward"] is not None), key=lambda s: s["reward"])
        if ranked and ranked[-1]["reward"] - ranked[0]["reward"] > margin:
            worst, best = ranked[0], ranked[-1]
            if not (pair := _trajectories(best, worst) if "turns" in best else _replies(best, worst, table)):
                rank_zero_warn("Some prompts give no pair, since their best and worst episodes do not open alike.")
                continue
            require(
                not (table and any(isinstance(text, str) and FORMULA.match(text) for text in pair.values())),
                f"The pair for {best['origin']} has text that a spreadsheet would run as a formula, so a table cannot "
                "hold it as it is. End --output with .jsonl.",
            )
            require(
                not (table and isinstance(pair["chosen"], list) and isinstance(pair["chosen"][0], str)),
                "In a table, a pair of plain dialogues would be read back as two texts. End --output with .jsonl.",
            )
            framing = {name: best["columns"][name] for name in TEMPLATE_COLUMNS if best["columns"].get(name)}
            framing |= {"tools": best["tools"]} if "tools" in best else {}
            cut = {name: True for name, x in zip(PAIR_CUT_OFF, (best, worst), strict=True) if is_cut_off(x)}
            yield pair | framing | cut | {"chosen_reward": best["reward"], "rejected_reward": worst["reward"]}


def _trajectories(best: Sample, worst: Sample) -> dict[str, Any] | None:
    """Two whole episodes, unless they answer different prompts. An agent's own chat has no need of the row's."""
    chosen, rejected = (row.get("dialogue") or row["messages"] for row in map(episode_columns, (best, worst)))
    if not forks(chosen, rejected) or best.get("tools") != worst.get("tools"):
        return None
    prompt = {} if "sequences" in best or "dialogue" in episode_columns(best) else {"prompt": best["prompt"]}
    return prompt | {"chosen": chosen, "rejected": rejected}


def _replies(best: Sample, worst: Sample, table: bool) -> dict[str, Any]:
    return {"prompt": best["prompt"], "chosen": _side(best, table), "rejected": _side(worst, table)}


def _side(sample: Sample, table: bool) -> Any:
    if isinstance(sample["prompt"], str):
        return sample["response"]
    text = (
        sample["response"] if continues_text(sample["prompt"]) else episode_columns(sample)["messages"][-1]["content"]
    )
    return [{"role": "assistant", "content": text}] if table and FORMULA.match(text) else text
