"""Ranks that have different numbers of pictures do not wait for each other, and end where one rank does."""

import pytest
import torch
from torch.testing import assert_close

from tests.distributed import launching
from tests.distributed.seeing import CASES

pytestmark = pytest.mark.xdist_group("ranks")


def test_two_ranks_agree_with_one(tmp_path):
    command = ["tests.distributed.seeing"]
    launching.run([command], tmp_path)
    launching.run([command] * 2, tmp_path, launching.ranks(2))
    for algorithm in CASES:
        for strategy in ["ddp"] if algorithm == "SFT" else ["ddp", "fsdp2"]:
            one, two = (torch.load(tmp_path / f"{algorithm}-{name}.pt") for name in ("auto-0", f"{strategy}-1"))
            assert_close(two, one, atol=3e-5, rtol=1e-3)
