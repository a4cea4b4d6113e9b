import logging
import os

# Before the libraries are imported, and inherited by the processes that tests start.
os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_SILENT="true", OMP_NUM_THREADS="1")
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false", COLUMNS="200")

import pytest
import torch

from tests import tiny

logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIT_RL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved(family)` is a folder that holds a tiny model and its tokenizer."""
    root = tmp_path_factory.mktemp("models")

    def folder(family):
        path = root / family
        if not path.exists():
            tiny.model(family).save_pretrained(path)
            tiny.tokenizer_for(family).save_pretrained(path)
        return str(path)

    return folder
