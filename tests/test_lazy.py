"""Packages whose names are imported on first use."""

import subprocess
import sys
from pathlib import Path

import pytest

import lit_rl

HOME = Path(__file__).parents[1]
ONE_OF_EACH = """
import sys, tests
from lit_rl import GRPO
from lit_rl.datamodules import TextDataModule
from lit_rl.rewards import Reward
print(*sys.modules)
"""


def test_one_name_does_not_import_its_neighbours():
    done = subprocess.run([sys.executable, "-c", ONE_OF_EACH], cwd=HOME, capture_output=True, text=True, check=True)
    unused = {"algorithms.ppo", "datamodules.tasks", "rewards.classifier", "rewards.embeddings", "rollouts.engine"}
    loaded = {name.removeprefix("lit_rl.") for name in done.stdout.split()}
    assert "algorithms.grpo" in loaded and not loaded & unused


@pytest.mark.parametrize("name", ["GRP", "__main__", "TYPE.CHECKING"])
def test_another_name_is_no_attribute(name):
    with pytest.raises(AttributeError, match=f"'lit_rl' has no attribute '{name}'"):
        lit_rl.__getattr__(name)
