from collections import Counter
from itertools import chain, count, islice
from statistics import fmean, pstdev

import datasets
import pytest
import torch

from lit_rl import UsageError
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.datamodules import TextDataModule
from lit_rl.datamodules.serving import streams
from lit_rl.rewards import FinalAnswer
from tests import tiny
from tests.datamodules.serving.test_serving import served

MATH = [{"question": f"m{n}", "Answer": n} for n in range(3)]
CODE = [{"prompt": f"c{n}", "tests": "x"} for n in range(9)]
MIX = {"train": {"math": MATH, "code": CODE}, "columns": {"prompt": "question"}}


class Counting(torch.utils.data.IterableDataset):
    """Every fifth row is too long for `max_prompt_length=4`."""

    def __init__(self, size=None):
        self.size, self.read = size, 0

    def __iter__(self):
        for n in islice(count(), self.size):
            self.read += 1
            yield {"prompt": f"s{n}" + "...." * (n % 5 == 4), "completion": " so"}


DROPS = {"max_prompt_length": 4, "truncation_side": None}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK", 6)
    monkeypatch.setattr(streams, "BLOCKS_KEPT", 2)


def prompts(data, steps):
    return [data.batch_at(step).prompts.prompts for step in range(steps)]


def test_without_weights_an_epoch_has_every_row_once():
    rows = list(chain(*prompts(served(**MIX), 6)))
    assert sorted(rows[:12]) == sorted(rows[12:]) == sorted(row.get("prompt") or row["question"] for row in MATH + CODE)
    assert rows[:12] != rows[12:]


def test_weights_hold_in_every_batch_and_each_source_is_used_evenly():
    batches = prompts(served(**MIX, weights={"math": 3, "code": 1}), 9)
    assert [sum(row[0] == "m" for row in batch) for batch in batches] == [3] * 9
    assert sorted(Counter(chain(*batches)).values()) == [1] * 9 + [9] * 3
    assert {row[0] for row in chain(*prompts(served(**MIX, weights={"math": 0, "code": 1}), 3))} == {"c"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (MIX | {"weights": {"maths": 1, "code": 1}}, "names 'maths', but the sources in `train` are math, code"),
        (MIX | {"weights": {"math": 1}}, "lacks the source 'code'"),
        (MIX | {"weights": {"math": -1, "code": 1}}, "0 or more"),
        (MIX | {"weights": {"math": 0, "code": 0}}, "Every weight is 0"),
        ({"train": CODE, "weights": {"code": 1}}, "is for named sources"),
        ({"train": {"prompt": ["a"], "topic": ["b"]}}, "If they are columns"),
        ({"train": {"math": MATH, "code": CODE}}, "math: train row 1: "),
    ],
)
def test_a_bad_mixture_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        served(**options)


def passes(completions, tests):
    return [None if test is None else 2 for test in tests]


def test_each_source_has_its_own_rewards_and_metrics(recwarn):
    module = tiny.module("REINFORCE", reward=[FinalAnswer(), passes])
    data = TextDataModule(**MIX, validation={"code": CODE[:2]}, batch_size=4)
    history = tiny.fit(module, data, steps=3, num_sanity_val_steps=1)
    assert (history["math/share"], history["code/reward"]) == ([0.25] * 3, [2] * 3)
    assert history["math/reward"] == history["reward/correct"] and history["code/unscored/correct"] == [1] * 3
    assert module.latest_metrics["val/code/reward"] == 2
    tiny.fit(module, TextDataModule(**MIX, batch_size=1), steps=4)
    assert not [warning for warning in recwarn if "stopped scoring" in str(warning.message)]


def test_named_validation_sets_may_differ_but_one_must_have_each_column():
    module = tiny.module("REINFORCE", reward=[FinalAnswer(), passes])
    tiny.trainer().validate(module, TextDataModule(None, MIX["train"], columns=MIX["columns"]), verbose=False)
    assert [module.latest_metrics[f"val/{name}/unscored/passes"] for name in ("math", "code")] == [1, 0]
    with pytest.raises(UsageError, match="needs `answer`"):
        tiny.trainer().validate(module, TextDataModule(None, {"a": CODE, "b": CODE}))


def test_each_source_holds_out_its_own_rows_and_scores_are_scaled_together():
    data = TextDataModule({"a": tiny.SCORED[:3], "b": tiny.SCORED[3:]}, validation_fraction=0.3)
    train, held = tiny.prepared(data, "ILQL")[1], data.splits["validation"]
    assert {name: len(split.records) for name, split in held.items()} == {"a": 1, "b": 1}
    scores = [record["scores"][0] for record in train.records]
    assert (5, train.summary.score_mean, train.summary.score_std) == pytest.approx(
        (len(scores), fmean(scores), pstdev(scores))
    )


def test_an_endless_stream_is_read_as_it_is_needed():
    stream = Counting()
    tiny.fit(tiny.module("SFT"), TextDataModule(stream, batch_size=4), steps=3)
    assert stream.read <= 24
    assert len(tiny.prepared(stream, max_train_rows=5)[1].records) == 5


@pytest.mark.parametrize("size", [5, 18, 21])
def test_a_stream_that_ends_has_epochs_with_every_row_once(size):
    stream = datasets.Dataset.from_list(list(Counting(size))).to_iterable_dataset()
    data = TextDataModule(stream, ["v"], batch_size=4, **DROPS)
    module = tiny.module("REINFORCE")
    rows = [sample["prompt"] for step in tiny.fit(module, data, steps=-1, max_epochs=2).samples for sample in step]
    kept = sorted(f"s{n}" for n in range(size) if n % 5 != 4)
    assert sorted(rows[: len(kept)]) == sorted(rows[len(kept) :]) == kept
    assert "val/reward" in module.latest_metrics


KINDS = {
    "mixed": lambda: MIX | {"weights": {"math": 1, "code": 2}},
    "stream": lambda: {"train": Counting(21)} | DROPS,
    "both": lambda: {"train": {"stream": Counting(), "code": CODE}} | DROPS,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_gets_the_same_rows(kind):
    def run(steps, folder, **options):
        module = tiny.module("REINFORCE", scheduler="linear")  # A schedule makes Lightning start its loader early.
        data = TextDataModule(**KINDS[kind](), batch_size=4)
        history = tiny.fit(module, data, steps, callbacks=[SafeCheckpoint()], default_root_dir=folder, **options)
        return [[sample["prompt"] for sample in step] for step in history.samples]

    assert run(3, "a") + run(7, "a", ckpt_path="last") == prompts(served(**KINDS[kind]()), 7)


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_and_spare_batches_change_nothing(kind):
    alone, halves = served(**KINDS[kind]()), [served(**KINDS[kind](), batch_size=2, rank=r, ranks=2) for r in (0, 1)]
    spares = [alone.spare_batch(2, attempt).prompts.prompts for attempt in (0, 1)]
    assert len({*spares[0], *spares[1]} - {*alone.batch_at(2).prompts.prompts}) == 8
    assert [row for half in halves for row in half.spare_batch(2, 1).prompts.prompts] == spares[1]
    assert [a + b for a, b in zip(*(prompts(half, 4) for half in halves), strict=True)] == prompts(alone, 4)
