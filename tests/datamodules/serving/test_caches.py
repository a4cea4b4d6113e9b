import json
import re
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from types import ModuleType

import pandas
import pytest

from lit_rl import Example
from lit_rl.datamodules import TextDataModule
from lit_rl.datamodules.serving import preparing
from lit_rl.datamodules.serving.scoring import score_examples
from lit_rl.datamodules.serving.store import MappedRecords
from lit_rl.datamodules.serving.views import Tokenising
from lit_rl.rewards import Classifier, Reward
from lit_rl.rewards.combined import WeightedSum
from tests import tiny
from tests.rows import save


def test_large_data_is_tokenised_once_for_each_content_and_tokenizer(monkeypatch):
    in_memory = tiny.prepared(save("rows.jsonl", tiny.SCORED))[1]
    calls, tokenise = [], Tokenising.__call__
    monkeypatch.setattr(preparing, "CACHE_FROM", 3)
    monkeypatch.setattr(Tokenising, "__call__", lambda *args: calls.append(1) or tokenise(*args))
    for _ in range(2):
        mapped = tiny.prepared(save("rows.jsonl", tiny.SCORED))[1]
        assert isinstance(mapped.records, MappedRecords)
        assert (list(mapped.records), mapped.summary, len(calls)) == (in_memory.records, in_memory.summary, 7)
    tiny.prepared(save("rows.jsonl", tiny.SCORED), family="llama")
    tiny.prepared(save("rows.jsonl", tiny.SCORED), max_length=100)
    tiny.prepared(save("rows.jsonl", tiny.SCORED[::-1]))
    assert len(calls) == 28


def test_scores_are_cached_by_the_rows_and_the_reward(capsys):
    def scores(rows, factor):
        def length(completions):
            print("called")
            return [factor * len(text) for text in completions]

        records = tiny.prepared(rows, "ILQL", scorer=length)[1].records
        assert [record["scores"] for record in records] == [[factor * len(row["completion"])] for row in rows]
        return capsys.readouterr().out.count("called")

    assert (scores(tiny.SCORED, 1), scores(tiny.SCORED, 1)) == (1, 0)
    assert (scores(tiny.SCORED, 2), scores(tiny.SCORED[1:], 1)) == (1, 1)


def test_a_classifier_changed_under_the_same_name_scores_afresh():
    tiny.tokenizer_for("classifier").save_pretrained("scorer")
    for seed, problem in [(0, None), (0, None), (1, None), (1, "multi_label_classification")]:
        model = tiny.model("classifier", seed)
        model.config.problem_type = problem
        model.save_pretrained("scorer")
        scorer = Classifier("scorer", 1)
        records = tiny.prepared(tiny.SCORED, "ILQL", scorer=scorer)[1].records
        assert [r["scores"][0] for r in records] == pytest.approx(scorer(tiny.PROMPTS, tiny.REPLIES))
    assert len(list(Path("cache").glob("scores-*/scores.npy"))) == 3


def test_a_scorer_sees_a_replys_calls():
    replies = [{"content": "a", "tool_calls": [{"name": "f", "arguments": {}}] * count} for count in (0, 2)]
    rows = [{"prompt": "a", "completion": reply | {"role": "assistant"}} for reply in replies]
    examples = list(TextDataModule().examples("train", rows))
    calls = WeightedSum(lambda completions: [len(reply.get("tool_calls", [])) for (reply,) in completions])
    assert score_examples(calls, examples.__iter__, 2, "rows").tolist() == [0, 2]


def test_columns_are_the_same_at_any_size(monkeypatch):
    row = {
        "day": date(2024, 2, 29),
        "when": [datetime(2024, 2, 29, 1, 2, 3, 4, UTC)],
        "price": {"net": Decimal("1.10")},
        "raw": b"\xff\0",
        "wait": timedelta(1, 2, 3),
        "exact": pandas.Timestamp(1234567890123456789),
    }
    monkeypatch.setattr(preparing, "CACHE_FROM", 1)
    for more, kind in [({"pair": (1, {2: "b"}), "odd": {"\0": 1}}, MappedRecords), ({"other": range(3)}, list)]:

        class Task(TextDataModule):
            def example(self, text, columns=row | more):
                return Example([text], columns=columns)

        data = Task(save("rows.jsonl", ["a", "b"]))
        tiny.fit(tiny.module("RLOO"), data)
        records = data.splits["train"][""].records
        assert isinstance(records, kind)
        assert repr(records[1]["columns"]) == repr(row | more)


helper = ModuleType("helper")


class Scaled(Reward):
    factor = 1

    def __call__(self, completions):
        return [self.factor * len(re.findall(".", text)) for text in completions]


def from_helper(completions):
    return [helper.factor * len(text) for text in completions]


def from_disk(completions):
    with open("factor.json") as file:
        factor = json.load(file)
    return [factor * len(text) for text in completions]


@pytest.mark.parametrize(("scorer", "caches"), [(Scaled(), 2), (from_helper, 0), (from_disk, 0)])
def test_scores_are_never_stale(monkeypatch, scorer, caches):
    for factor in (1, 2):
        monkeypatch.setattr(Scaled, "factor", factor)
        helper.factor = factor
        Path("factor.json").write_text(str(factor))
        records = tiny.prepared(tiny.SCORED, "ILQL", scorer=scorer)[1].records
        assert [record["scores"] for record in records] == [[factor * len(row["completion"])] for row in tiny.SCORED]
    assert len(list(Path("cache").glob("scores-*/scores.npy"))) == caches
