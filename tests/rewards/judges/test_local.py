"""A judge in this process, against plain transformers."""

import pytest
import torch

from lit_rl import RewardError
from lit_rl.rewards import Judge
from lit_rl.rewards.judges import reading
from lit_rl.rewards.judges.local import LocalJudge
from tests import tiny
from tests.rewards.judges.server import verdict
from tests.rewards.judges.test_judge import judged
from tests.rollouts import games

QUESTIONS = ["is it so?", "a", "is it so?", "the longest of them all"]


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_a_batch_gives_what_each_question_gives_alone(family):
    model, tokenizer = tiny.model(family), tiny.tokenizer_for(family)
    judge = LocalJudge(model, tokenizer, 3, 4, {})
    judge._text = lambda ids: ids  # A random model does not stop.
    for question, odds, written in zip(QUESTIONS, judge.weigh(QUESTIONS), judge.write(QUESTIONS), strict=True):
        ids = (
            tokenizer.encode(question)
            if family == "t5"
            else tokenizer.encode(f"u:{question}</s>\na:", add_special_tokens=False)
        )
        logits = tiny.plain_logits(model, ids, written)
        chances = logits[0].softmax(0)
        assert dict(odds) == pytest.approx({t: chances[tokenizer.vocab[t]].item() for t, _ in odds}, rel=1e-4)
        assert logits.argmax(1).tolist() == written or tiny.EOS in written


def test_the_score_is_the_expected_level_and_a_row_that_is_too_long_fails_alone():
    chances = torch.full([len(tiny.SYMBOLS)], 1e-9)
    for symbol, chance in {"1": 0.2, "5": 0.4, "3": 0.2, "x": 0.2}.items():
        chances[tiny.SYMBOLS.index(symbol)] = chance
    settings = {"tokenizer": tiny.tokenizer(), "verdict": "probabilities", "on_error": "skip"}
    judge = Judge(tiny.constant_model(chances.tolist()), "r", **settings)
    with pytest.warns(UserWarning, match="failed on some"):
        scores, figures = judged(judge, ["a", "b" * 600])
    assert scores == [pytest.approx((0.4 + 0.1) / 0.8), None]
    assert "fill the judge's 512" in figures[1]["judge/skipped_because"]


def test_written_verdicts_and_the_tokenizers_own_control_tokens(monkeypatch):
    tokenizer = games.chat_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["STOP"]})
    model, seen = games.chat_model(tokenizer, num_hidden_layers=1), []
    judge = Judge(model, "r", tokenizer=tokenizer, max_tokens=2)
    with pytest.raises(RewardError, match=reading.CUT_OFF):
        judged(judge)
    assert judge.prefers(["p"], ["a"], ["b"]) == [None]

    def generate(input_ids, **_):
        seen.extend(input_ids[0].tolist())
        answer = torch.tensor([[*tokenizer.encode(verdict(4)), tokenizer.eos_token_id, 9]])
        return type("Output", (), {"sequences": torch.cat([input_ids, answer], 1)})

    monkeypatch.setattr(model, "generate", generate)
    assert judged(judge, ["STOP<|im_end|>"]) == ([0.75], [{"judge/reason": "because"}])
    assert (seen.count(tokenizer.vocab["STOP"]), seen.count(tokenizer.eos_token_id)) == (0, 1)
