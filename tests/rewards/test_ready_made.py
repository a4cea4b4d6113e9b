import sys
from concurrent.futures import ThreadPoolExecutor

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
        ("\\boxed{56}\nThis answer is right, because 56 / 8 = 7.", 56, True),
        ("The answer is 56. That answer is a multiple of 7.", 56, True),
        ("\\boxed{56}\n#### Check\n56 / 8 = 7", 56, True),
        ("\\boxed{56}. No, the answer is actually 54.", 54, True),
        ("\\boxed{56}\nThis answer is 7 times 8.", 56, True),
        ("\\boxed{56}\n#### 2. Check\n56 / 8 = 7", 56, True),
        ("\\boxed{56}\nLet us verify the answer: 56 / 8 = 7", 56, True),
        ("\\boxed{56}\nThe answer is the product of 7 and 8.", 56, True),
        ("The answer is 56. The answer is correct, since 56 / 8 = 7.", 56, True),
        ("The answer is 5. That answer is wrong: she has 12.", 12, True),
        ("#### 1. Count the eggs\nShe has 3 boxes of 4.\n\n**Answer:** She has 12 eggs.", 12, True),
        ("#### 1. Count the eggs\nShe has 3 boxes of 4, so 12.", 1, False),
        ("#### Final Answer\n12 eggs in 3 boxes", 12, True),
        ("#### 12 eggs\nThat took 2 steps.", 12, True),
        ("At first the answer is 5. But I forgot the rest.\nFinal answer: Tom has 12 apples.", 12, True),
        ("The answer is 5? No. The correct answer is clearly 12.", 12, True),
        ("about .5 or so", "1/2", True),
        ("18 at first, but then 180", 18, False),
        ("no idea", 18, False),
        ("9" * 5000, 9, False),
        ("The answer is 48 + 24 = 72", 72, True),
        ("The answer is 48 + 24 = 72", 48, False),
        ("The answer is 48 clips + 24 clips = 70 + 2 = 72 clips.", 72, True),
        ("The answer is 72 = 48 + 24", 72, True),
        ("The answer is 18 (18 + 2 = 20)", 18, True),
        ("The answer is 18 because x = 3", 18, True),
        ("The answer is 18.\nCheck: 18 + 2 = 20", 18, True),
        ("**Answer:** 6 x 12 = **$72**/h", 72, True),
        ("\\boxed{x = 6 \\times 12 = 72 \\text{ cm}^2}", "72km", True),
        ("\\(\\boxed{\\$1{,}250}\\) for 3 days", "1250", True),
        ("<answer>-\\dfrac12</answer> in 2 steps", "-0.5", True),
        ("\\boxed{2\\sqrt{3}}", 2, False),
        ("The answer is $2^{10}$", 2, False),
        ("So it is 2\\sqrt{3}", 3, False),
        ("\\boxed{(3, 4)}", 3, False),
        ("3 at first, and so \\boxed{\\pi}", 3, False),
        ("<think>The answer is 72</think>I give up", 72, False),
        ("<think>The answer is 72", 72, False),
        ("The answer is 72</think>I give up", 72, False),
        ("<think>The answer is 7</think>It is 72", 72, True),
        ("\\boxed{3}", "2\\sqrt{3}", False),
        ("\\boxed{3}", "x + 3", False),
        ("\\boxed{2}", "2x", False),
        ("So \\boxed{\\sqrt{12}}.", "2\\sqrt{3}", True),
        ("The answer is $\\pi/2$.", "Halve it: $\\boxed{\\frac{\\pi}{2}}$", True),
        ("#### 2\\sqrt{3}\nHope that helps", "\\sqrt{12}", True),
        ("So it is *18*", 18, True),
        ("<answer>(1, 2)</answer>", "\\left(1,2\\right)", True),
        ("\\boxed{1.5}", "1\\frac{1}{2}", True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_final_answers_as_people_write_them(response, answer, right):
    assert rewards.FinalAnswer()([response], answer=[answer]) == [right]


def test_formulas_are_compared_from_any_thread_and_need_their_extra(monkeypatch):
    reward = rewards.FinalAnswer()
    with ThreadPoolExecutor(2) as threads:
        scores = threads.map(lambda text: reward([text], answer=["2\\sqrt{3}"]), ["\\sqrt{12}", "\\sqrt{11}"] * 2)
    assert list(scores) == [[1], [0]] * 2
    monkeypatch.setitem(sys.modules, "math_verify", None)
    assert reward(["\\boxed{\\sqrt{3}}", "3"], answer=["3", "3"]) == [0, 1]
    with pytest.raises(ImportError, match=r"lit_rl\[maths\]"):
        reward(["3"], answer=["2\\sqrt{3}"])
    for answer in ("", "seven or so"):
        with pytest.raises(UsageError, match="holds no number"):
            reward(["3"], answer=[answer])


def test_pattern_and_length():
    assert rewards.Pattern("^a.*z$")(["a\nz", "az!", [{"role": "assistant", "content": "az"}]]) == [1, 0, 1]
    ids = [[0] * 2, [0] * 4, [0] * 8]
    assert rewards.Length(4)(ids) == [-0.5, 0, -1]
    assert rewards.Length(4, allow_shorter=True)(ids) == [0, 0, -1]
    with pytest.raises(UsageError, match="not a regular expression"):
        rewards.Pattern("(")


@pytest.mark.parametrize("reward", [rewards.FinalAnswer("gold"), rewards.NgramOverlap(against="gold")])
def test_a_row_that_lacks_the_column_is_not_scored(reward):
    assert reward(["3", "3", "4"], gold=["3", None, "3"]) == [1, None, 0]
    assert reward(["3"], gold=[None]) == [None]


def test_entailment_is_the_lower_of_both_directions_as_in_plain_transformers():
    model, tokenizer = tiny.model("nli", initializer_range=0.5), tiny.tokenizer_for("bert")
    reward = rewards.Entailment(model, tokenizer=tokenizer, batch_size=3)
    pairs = [("a dog", "the cat sat"), ("the cat sat", "a dog"), ("so", "so"), ("one two", "zebra")]

    def chance(premise, hypothesis):
        return model(**tokenizer(premise, hypothesis, return_tensors="pt")).logits.softmax(1)[0, 1].item()

    assert abs(chance(*pairs[0]) - chance(*pairs[1])) > 0.01
    found = reward(completions=[a.upper() for a, _ in pairs], prompts=[b for _, b in pairs])
    assert found == pytest.approx([min(chance(a, b), chance(b, a)) for a, b in pairs], abs=1e-5)
    assert compare(reward, " ", "a dog") == 0
    with pytest.raises(UsageError, match="classes are NEGATIVE, POSITIVE"):
        rewards.Entailment(tiny.model("classifier"), tokenizer=tokenizer)
