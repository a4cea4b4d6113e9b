from itertools import chain

import datasets
import pytest

from lit_rl.callbacks import SafeCheckpoint
from lit_rl.datamodules import TextDataModule
from lit_rl.datamodules.serving import streams
from tests import tiny
from tests.datamodules.serving.test_mixing import DROPS, Counting, prompts
from tests.datamodules.serving.test_serving import served

KEPT = [f"s{n}" for n in range(15) if n % 5 != 4]
OPTIONS = DROPS | {"shuffle": False}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK", 6)
    monkeypatch.setattr(streams, "BLOCKS_KEPT", 1)


def plain():
    return datasets.Dataset.from_list(list(Counting(15))).to_iterable_dataset(num_shards=3)


def shuffled():
    return plain().shuffle(seed=1, buffer_size=8).map(dict)


def own_order(epoch):
    (stream := shuffled()).set_epoch(epoch)
    return [row["prompt"] for row in stream if row["prompt"] in KEPT]


def test_each_epoch_has_the_streams_own_order_for_it():
    expected = [*own_order(0), *own_order(1), *own_order(2)]
    assert own_order(0) != own_order(1)
    assert list(chain(*prompts(served(source := shuffled(), **OPTIONS), 9))) == expected
    assert source.epoch == 0
    mixed = chain(*prompts(served({"a": shuffled(), "b": ["b"]}, **OPTIONS), 18))
    assert [row for row in mixed if row != "b"] == expected
    halves = [prompts(served(shuffled(), 2, rank, 2, **OPTIONS), 9) for rank in (0, 1)]
    assert [row for a, b in zip(*halves, strict=True) for row in a + b] == expected


def test_a_stream_that_was_not_shuffled_keeps_its_order():
    assert list(chain(*prompts(served(plain(), **OPTIONS), 9))) == KEPT * 3


def test_a_short_stream_is_shuffled_again_too(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK", 128)
    rows = list(chain(*prompts(served(shuffled(), **OPTIONS), 6)))
    assert rows[:12] == own_order(0) != rows[12:] and sorted(rows[12:]) == sorted(KEPT)


def test_a_run_resumes_exactly_in_any_epoch():
    def run(steps, **options):
        data = TextDataModule(shuffled(), batch_size=4, **OPTIONS)
        history = tiny.fit(tiny.module("REINFORCE"), data, steps, callbacks=[SafeCheckpoint()], **options)
        return [sample["prompt"] for step in history.samples for sample in step]

    rows = run(4) + run(6, ckpt_path="last") + run(9, ckpt_path="last")
    assert rows == [*own_order(0), *own_order(1), *own_order(2)]
