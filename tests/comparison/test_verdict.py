import json

import pytest

from lit_rl.comparison.measures import Pair, all_measures, broken_down, idle
from lit_rl.comparison.showing import page, show_result
from lit_rl.comparison.statistics import perplexities
from lit_rl.comparison.verdict import Standards, judge_all

HOSTILE = "<script>alert(1)</script> [bold]x[/bold] \x1b[31m"
WEIGHTS = {"main": 1.0, "rude": -0.1, "watched": 0.0}


def pairs_of(count=20, topic=lambda row: "x", **changes):
    """Each change is what B adds to a reward, or a function that gives it for a row."""

    def sample(row, is_b):
        shifts = {name: shift(row) if callable(shift) else shift for name, shift in changes.items() if is_b}
        rewards = {name: row / 100 + shifts.get(name, 0) + is_b * (row % 2 - 0.5) / 100 for name in WEIGHTS}
        text = {"prompt": f"row {row} {HOSTILE}", "response": f"{is_b} {HOSTILE}", "origin": HOSTILE}
        total = sum(WEIGHTS[name] * score for name, score in rewards.items())
        return [text | {"reward": total, "rewards": rewards, "columns": {"Topic": topic(row)}, "length": 3 + 9 * is_b}]

    return [Pair(sample(row, False), sample(row, True)) for row in range(count)]


def judged(pairs, by=(), perplexity=None, **standards):
    return judge_all(pairs, all_measures(WEIGHTS, 1, None), Standards(**standards), by, perplexity)


@pytest.mark.parametrize(
    ("changes", "standards", "go", "worse"),
    [
        ({"main": 0.2}, {}, True, []),
        ({}, {}, False, []),
        ({"main": -0.2}, {}, False, ["reward", "reward/main"]),
        ({"main": 0.2, "rude": 0.1}, {}, False, ["reward/rude"]),
        ({"main": 0.2, "watched": -0.1}, {}, False, ["reward/watched"]),
        ({"main": 0.2, "watched": -0.1}, {"lower_is_better": ["reward/watched"]}, True, []),
        ({"main": 0.2, "watched": -0.1}, {"tolerance": {"reward/watched": 0.15}}, True, []),
        ({"main": 0.2}, {"tolerance": {"length": 5}}, False, ["length"]),
        ({"main": 0.2}, {"tolerance": {"kl": 5}}, False, []),
        ({"watched": 0.2}, {"decide_by": "reward/watched"}, True, []),
    ],
)
def test_a_go_needs_a_gain_and_nothing_worse(changes, standards, go, worse):
    verdict = judged(pairs_of(**changes), **standards)["verdict"]
    assert (verdict["go"], verdict["worse"]) == (go, worse)
    assert all(name in " ".join(verdict["reasons"]) for name in worse)


@pytest.mark.parametrize(("rise", "go"), [(0.01, True), (0.38, False)])
def test_a_gain_in_reward_does_not_hide_a_large_rise_in_perplexity(rise, go):
    perplexity = perplexities([3.47] * 4, [3.47 + rise + x / 1000 for x in range(4)], [1] * 4)
    result = judged(pairs_of(main=0.3), perplexity=perplexity)
    assert (result["verdict"]["go"], result["perplexity"]["change"]) == (go, "tolerated" if go else "worse")


def test_a_loss_on_some_rows_is_named_and_one_row_gives_no_interval():
    topics = ["rare"] * 4 + ["usual"] * 16 + [None]
    result = judged(pairs_of(21, topics.__getitem__, main=lambda row: 0.5 if row > 3 else -0.1), by=["topic"])
    assert result["reward"]["change"] == "better" and result["verdict"]["worse"] == ["reward where topic is rare"]
    assert result["by"]["topic"]["rare"]["reward"]["difference"] == pytest.approx(-0.1)
    assert result["by"]["topic"]["(empty)"]["reward"]["low"] is None
    json.dumps(result, allow_nan=False)


def test_many_numbers_are_divided_into_quarters():
    sizes = {value: len(rows) for value, rows in broken_down(pairs_of(16, str), "topic").items()}
    assert list(sizes.items()) == [("0 to 3", 4), ("4 to 7", 4), ("8 to 11", 4), ("12 to 15", 4)]
    assert list(broken_down(pairs_of(3, lambda row: str(10 - row)), "topic")) == ["8", "9", "10"]
    assert len(broken_down(pairs_of(3, lambda row: [row % 2]), "topic")) == 2


def test_responses_that_go_unscored_count_against_a_model():
    pairs = pairs_of(main=0.2)
    for pair in pairs[:10]:
        pair.b[0]["rewards"]["watched"] = None
    assert judged(pairs)["verdict"]["worse"] == ["unscored/watched"]


@pytest.mark.parametrize(("scores", "left_out"), [([0, 1], "best@2"), ([0.2, 0.9], "pass@2"), ([0, 7], "pass@2")])
def test_pass_at_k_is_for_verdicts_and_best_of_k_for_other_rewards(scores, left_out):
    samples = [{"reward": score, "rewards": {"main": score}} for score in scores]
    assert idle(samples, all_measures({"main": 1}, 2, "main"), "main") & {"best@2", "pass@2"} == {left_out}


def test_the_page_shows_the_extremes_and_text_stays_text(capsys):
    pairs = pairs_of(30, lambda row: HOSTILE, main=lambda row: row - 15.5)
    result = judged(pairs, by=["topic"]) | {
        "about": dict.fromkeys(("a", "b", "summary"), HOSTILE) | {"notes": [HOSTILE]}
    }
    html = page(result, pairs)
    gains, losses = html.split("The largest gains")[1].split("The largest losses")
    assert gains.index("row 29 ") < gains.index("row 20 ") and losses.index("row 0 ") < losses.index("row 9 ")
    assert "row 15 " not in html and "<script" not in html and "\x1b" not in html and "&lt;script&gt;" in html
    show_result(result)
    printed = capsys.readouterr().out
    assert "[bold]x[/bold] \\x1b[31m" in printed and "\x1b" not in printed and "NO-GO" in printed
