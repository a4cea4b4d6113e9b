"""`Product`, and the rules that are made to be its factors."""

import json
from pathlib import Path

import pytest
import torch

from lit_rl import RewardError, UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.rewards import CopyPenalty, FinalAnswer, NoCopy, NoRepeats, Product, Reward
from lit_rl.rewards.combined import WeightedSum
from tests import tiny
from tests.rewards.test_protocol import score

pytestmark = pytest.mark.filterwarnings("ignore:The reward .* failed on some")


def by_letter(name, values, seen=None, **settings):
    def reward(completions):
        if seen is not None:
            seen.append("".join(completions))
        return [values["vwxyz".index(text)] for text in completions]

    return Reward(reward, name, **settings)


def test_a_zero_is_final_and_spares_the_later_factors():
    seen = []
    factors = [by_letter("a", [0.5, 0, None, None, 2]), by_letter("b", [0.5, 9, 0, 1, None], seen)]
    totals, parts = score(Product(factors, weight=2), "vwxyz")
    assert parts == {"product": [0.25, 0, 0, None, None]}
    assert totals == [0.5, 0, 0, None, None]
    assert score(Product(factors), "w")[0] == [0]
    assert seen == ["vxyz"]


def test_a_factor_is_called_like_any_reward():
    tries = []

    async def flaky(completions, Topic, trainer_state, log_extra):
        tries.append(Topic)
        if len(tries) == 1:
            raise OSError
        log_extra("step", [trainer_state.global_step] * len(completions))
        return [{"score": 3, "topic": topic} for topic in Topic]

    inner = Product([by_letter("a", [0, 1, 0.5]), Reward(flaky, retries=1)], "inner")
    reward, figures = WeightedSum(Product([inner, by_letter("b", [2, 2, 2])])), [{}, {}, {}]
    reward.progress["global_step"] = 7
    assert reward(["p"] * 3, list("vwx"), [{"topic": x} for x in "ijk"], list("123"), figures)[0] == [0, 6, 3]
    assert tries == [["j", "k"]] * 2
    assert figures[0] == {"product/inner": 0, "product/inner/a": 0}
    assert (figures[2]["product/inner/flaky/topic"], figures[2]["product/inner/flaky/step"]) == ("k", 7)


def test_a_factor_that_reads_a_group_gets_all_of_it():
    seen = []
    product = Product([by_letter("a", [0, 1, 0, 0, 1]), by_letter("b", [5, 4, 3, 2, 1], seen, per_group=True)])
    assert WeightedSum(product)(["p"] * 5, list("vwxyz"), [{}] * 5, list("11223"))[0] == [0, 4, 0, 0, 1]
    assert seen == ["vw", "z"]


def test_the_models_of_factors_follow_the_device():
    factor = Reward(tiny.vowels)
    factor.model = torch.nn.Linear(1, 1)
    Reward(Product([Product([factor])])).to(torch.device("meta"))
    assert factor.model.weight.is_meta and not factor.model.training


def test_a_column_that_a_factor_lacks_is_found_before_training():
    reward = WeightedSum(Product([FinalAnswer(), lambda completions, topic, optional=None: []]))
    assert reward.missing_columns([]) == [("product", "answer"), ("product", "topic")]
    assert not reward.missing_columns(["answer", "topic"])


def test_bad_factors():
    ranks = Reward(tiny.vowels)
    ranks.relative = True
    for factors, message in [
        ([], "no factors"),
        ([Reward(tiny.vowels, weight=2)], "vowels has a weight"),
        ([ranks], "vowels gives ranks"),
        ([Reward(tiny.vowels, "score")], "cannot be called"),
    ]:
        with pytest.raises(UsageError, match=message):
            Product(factors)
    with pytest.raises(RewardError, match=r"factor copy gave -1\.0 for row 2"):
        score(Product([CopyPenalty()]), "xp")


def test_a_run_stops_when_a_factor_fails_on_the_few_samples_that_reach_it():
    def first_only(completions):
        return [number == 0 for number in range(len(completions))]

    product = Product([first_only, Reward(lambda completions: 1 / 0, on_error="skip")])
    with pytest.raises(UsageError, match=r"(?s)product has failed on most samples.*ZeroDivisionError"):
        tiny.fit(tiny.module("RLOO", reward=product), TextDataModule(tiny.PROMPTS[:4], batch_size=2), 4)


def test_a_product_in_a_config_is_logged_and_comes_back_with_the_run(cli, saved):
    factors = ["tests.tiny.vowels", {"class_path": "Constant", "init_args": {"value": 0.5}}]
    reward = {"class_path": "Product", "init_args": {"factors": factors}}
    model = {"policy": str(saved("gpt2")), "reward": reward, "sampling": {"max_new_tokens": 8}}
    config = {"model": {"class_path": "RLOO", "init_args": model}, "data": {"train": "rows.txt", "batch_size": 2}}
    Path("rows.txt").write_text("a cat\nthe dog\n")
    Path("c.yaml").write_text(json.dumps(config | {"trainer": {"max_steps": 1, "default_root_dir": "run"}}))
    cli("fit", "--config", "c.yaml")
    assert "train/reward/product/vowels" in Path("run/metrics.csv").read_text()
    cli("predict", "--ckpt_path=run/export", "--input=rows.txt", "--candidates=4", "--output=out.jsonl")
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    expected = [x / 2 for x in tiny.vowels([row["response"] for row in rows])]
    assert any(expected) and [row["reward"] for row in rows] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("response", "original", "expected"),
    [
        ("The film is a bore.", "the movie is dull .", 1),
        ("The film is a dull film.", "the movie is dull .", 0),
        ("The film is is a bore.", "the movie is dull .", 0),
        ("It is a bore, it is.", "the movie is dull .", 0),
        ("The plot and the cast bore.", "the movie is dull .", 1),
        ("A very, very boring film.", "the movie is very very dull .", 1),
        ("A very, very, very boring film.", "the movie is very very dull .", 0),
    ],
)
def test_rules_called_by_hand(response, original, expected):
    product = Product([NoCopy(), NoRepeats()])
    given = product(completions=[response, original], prompts=[original] * 2)
    assert [row["score"] for row in given] == [expected, 0]
