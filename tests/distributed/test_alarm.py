import re

import pytest
import torch

from tests.distributed import launching


@pytest.mark.parametrize(("strategy", "place"), [("fsdp2", "forward"), ("fsdp2", "backward"), ("ddp", "backward")])
def test_an_error_in_one_ranks_pass_ends_all_and_each_names_it(tmp_path, strategy, place):
    command = ["tests.distributed.failing", strategy, place]
    with launching.started([command] * 2, tmp_path, launching.ranks(2)) as processes:
        for process in processes:
            process.join(60)
        assert [process.exitcode for process in processes] == [1, 1]
    waiting, failed = launching.outputs_in(tmp_path, 2)
    assert re.search("Rank 1 failed with .*Out ?of ?memory", waiting, re.IGNORECASE)
    assert "OutOfMemoryError: no room for 2 GiB" in failed
    if strategy == "ddp":
        assert torch.load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == 1
