import io
import threading
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal

import numpy as np
import pandas
import pytest
import torch
import xxhash
from PIL import Image

from lit_rl.datamodules.serving.content import content_of
from lit_rl.types import Example
from tests import tiny


@dataclass
class Case:
    hidden: object = field(repr=False)


class World:
    def __init__(self, n):
        self.n, self.lock, self.itself = n, threading.Lock(), self


def array(n):
    return np.where(np.arange(5000) == 2500, n, 0)  # Its repr leaves out the middle.


def picture(n):
    Image.new("RGB", (2, 2), (n, 0, 0)).save(file := io.BytesIO(), "png")
    return Image.open(file)


MAKERS = {
    "picture": picture,
    "array": array,
    "tensor": lambda n: torch.tensor(array(n)).bfloat16(),
    "table": lambda n: pandas.DataFrame({"a": array(n)}),
    "set": lambda n: {World(n), "a"},
    "dataclass": lambda n: Case(World(n)),
    "nested": lambda n: {"a": [(World(n),)]},
    "function": lambda n: lambda: n,
}


@pytest.mark.parametrize("kind", MAKERS)
def test_an_object_enters_the_digest_by_its_content(kind):
    values = [MAKERS[kind](n) for n in (1, 1, 2)]
    first, same, other = (tiny.prepared([{"text": "a", "thing": value}])[1].digest for value in values)
    assert first == same != other


def test_a_set_has_no_order():
    assert repr({0, 8}) != repr({8, 0}) and content_of({0, 8}) == content_of({8, 0})


def test_plain_rows_keep_the_digest_that_checkpoints_hold():
    columns = {"a": [1, 0.5, None, True, ("é",), {2: b"x"}], "b": date(2024, 1, 1), "c": Decimal(1), "d": np.int64(1)}
    assert content_of(example := Example(["a", "b"], 1.0, columns=columns)) == repr(example)
    text = "Example(turns=['', 'a'], score=None, rejected=None, columns={'text': 'a'}, model_prompt=None)"
    assert tiny.prepared([{"text": "a"}])[1].digest == xxhash.xxh3_128_hexdigest(text.encode())
