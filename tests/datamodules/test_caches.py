from pathlib import Path

import pytest

from lit_rl.datamodules import preparing
from lit_rl.datamodules.store import MappedRecords
from lit_rl.datamodules.views import Tokenising
from lit_rl.rewards import Classifier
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


def test_a_classifier_retrained_under_the_same_name_scores_afresh():
    tiny.tokenizer_for("classifier").save_pretrained("scorer")
    for seed in (0, 1):
        tiny.model("classifier", seed).save_pretrained("scorer")
        scorer = Classifier("scorer", 1)
        records = tiny.prepared(tiny.SCORED, "ILQL", scorer=scorer)[1].records
        assert [r["scores"][0] for r in records] == pytest.approx(scorer(tiny.PROMPTS, tiny.REPLIES))
    assert len(list(Path("cache").glob("scores-*/scores.npy"))) == 2
