import pytest
import torch

from lit_rl import UsageError, rewards
from lit_rl.rewards.combined import WeightedSum
from tests import tiny


def compare(reward, response, original):
    return reward(completions=[response], prompts=[original])[0]


def test_case_and_spacing_are_not_a_difference():
    pair = "It isn't “good”, really.", "it is n't `` good '' , really . "
    assert compare(rewards.EditDistance(), *pair) == 0
    assert compare(rewards.NgramOverlap(), *pair) == 1


def test_worked_values():
    assert compare(rewards.EditDistance(), "kitten", "sitting") == pytest.approx(3 / 7)
    assert compare(rewards.EditDistance("word"), "a b c d", "a x c") == 0.5
    assert compare(rewards.NgramOverlap(), "a b c", "a b d") == pytest.approx((2 / 4 + 1 / 3 + 0) / 3)
    assert compare(rewards.NgramOverlap(), "", "a") == 0


@pytest.mark.parametrize(
    ("response", "copy"),
    [("a b c d x", True), ("e d c b a", True), ("b d", True), ("a b c d e f g h", True), ("a b c x y", False)],
)
def test_copies(response, copy):
    assert compare(rewards.CopyPenalty(), response, "a b c d e") == -copy


def test_embedding_rewards_match_transformers_on_single_rows():
    model, tokenizer = tiny.model("bert"), tiny.tokenizer_for("bert")
    pairs = [("a cat", "the dog sat down"), ("so", "so")]
    inputs = {"completions": [a for a, _ in pairs], "prompts": [b for _, b in pairs]}
    similarity = rewards.EmbeddingSimilarity(model, tokenizer=tokenizer)(**inputs)
    coverage = rewards.Coverage(model, tokenizer=tokenizer)(**inputs)
    for i, pair in enumerate(pairs):
        a, b = (model(torch.tensor([tokenizer.encode(text)]))[0][0].detach() for text in pair)
        assert similarity[i] == pytest.approx(torch.cosine_similarity(a.mean(0), b.mean(0), 0).item(), abs=1e-5)
        assert coverage[i] == pytest.approx(torch.cosine_similarity(b[:, None], a, 2).amax(1).mean().item(), abs=1e-5)


def test_the_published_paraphrase_reward_can_be_written():
    label = rewards.LabelConsistency(tiny.model("classifier"), None, tokenizer=tiny.tokenizer_for("bert"), weight=0.9)
    similarity = rewards.EmbeddingSimilarity(tiny.model("bert"), tokenizer=tiny.tokenizer_for("bert"), weight=0.9)
    totals, _ = WeightedSum([label, similarity, rewards.Constant(-0.7, weight=0.9)])(["a cat"], ["a cat"], [{}], ["1"])
    assert totals == pytest.approx([0.9 * (1 + 1 - 0.7)])


@pytest.mark.parametrize(
    ("response", "answer", "right"),
    [
        ("She pays $1,250.00.", "2 × 625\n#### 1250", True),
        ("The answer is 18, since 9 + 9 takes 2 steps", 18, True),
        ("\\boxed{\\frac{1}{2}}", 0.5, True),
        ("It falls to −3.", "-3", True),
        ("10-3", 3, True),
        ("about .5 or so", "1/2", True),
        ("18 at first, but then 180", 18, False),
        ("no idea", 18, False),
        ("9" * 5000, 9, False),
    ],
    ids=range(9),
)
def test_final_answers_as_people_write_them(response, answer, right):
    assert rewards.FinalAnswer()([response], answer=[answer]) == [right]


def test_pattern_and_length():
    assert rewards.Pattern("^a.*z$")(["a\nz", "az!", [{"role": "assistant", "content": "az"}]]) == [1, 0, 1]
    ids = [[0] * 2, [0] * 4, [0] * 8]
    assert rewards.Length(4)(ids) == [-0.5, 0, -1]
    assert rewards.Length(4, allow_shorter=True)(ids) == [0, 0, -1]
    with pytest.raises(UsageError, match="not a regular expression"):
        rewards.Pattern("(")
