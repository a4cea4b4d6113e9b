from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pandas
import pytest

from lit_rl import Example, rewards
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


@pytest.mark.parametrize("kind", ["Classifier", "EmbeddingSimilarity"])
def test_a_models_scores_are_cached_by_the_rows_and_the_weight(monkeypatch, kind):
    cls, calls = getattr(rewards, kind), []
    call = cls.__call__
    monkeypatch.setattr(cls, "__call__", lambda self, **inputs: calls.append(1) or call(self, **inputs))

    def scores(rows, weight):
        model, tokenizer = tiny.model("classifier"), tiny.tokenizer_for("classifier")
        arguments = (model, 1) if kind == "Classifier" else (model.base_model,)
        scorer = Reward(cls(*arguments, tokenizer=tokenizer), weight=weight)
        return [record["scores"][0] for record in tiny.prepared(rows, "ILQL", scorer=scorer)[1].records]

    first = scores(tiny.SCORED, 1)
    assert (scores(tiny.SCORED, 1), len(calls)) == (first, 1)
    assert scores(tiny.SCORED, 2) == pytest.approx([2 * score for score in first])
    assert scores(tiny.SCORED[1:], 1) == pytest.approx(first[1:], abs=1e-5)
    assert len(calls) == 3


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


def test_a_users_code_is_never_cached():
    class Own(Classifier):
        def __call__(self, completions):
            return [factor * len(text) for text in completions]

    own = Own(tiny.model("classifier"), 1, tokenizer=tiny.tokenizer_for("classifier"))
    for factor in (1, 2):
        for scorer in (own, own.__call__):
            records = tiny.prepared(tiny.SCORED, "ILQL", scorer=scorer)[1].records
            assert [r["scores"] for r in records] == [[factor * len(row["completion"])] for row in tiny.SCORED]
    assert not list(Path("cache").glob("scores-*"))
