import gc
import logging
import os
import sys
import warnings

# Before the libraries are imported, and inherited by the processes that tests start.
os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_SILENT="true", OMP_NUM_THREADS="1")
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false", COLUMNS="200")
os.environ.update(WANDB_ERROR_REPORTING="false")

import pytest
import torch

from lit_rl.cli import main
from tests import tiny, tiny_vision
from tests.rollouts import games

logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Frees what the last test left, and sets the rest aside, so that a collection sweeps only one test's objects."""
    gc.collect()
    gc.freeze()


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
        if not path.exists() and family in tiny_vision.FAMILIES:
            tiny_vision.save(family, path)
        elif not path.exists():
            tokenizer = games.chat_tokenizer() if family == "chat" else tiny.tokenizer_for(family)
            (games.chat_model(tokenizer) if family == "chat" else tiny.model(family)).save_pretrained(path)
            tokenizer.save_pretrained(path)
        return str(path)

    return folder


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs `lit-rl` in this process, and returns what it printed. A refusal must be expected with `fails`."""
    monkeypatch.setattr("sys.argv", ["lit-rl"])
    monkeypatch.setattr("sys.path", list(sys.path))

    def run(*args, fails=False):
        capsys.readouterr()
        code = 0
        with warnings.catch_warnings():
            try:
                main([str(arg) for arg in args])
            except SystemExit as error:
                code = error.code
        output = "".join(capsys.readouterr())
        assert code == (2 if fails else 0), output
        return output

    return run


@pytest.fixture
def tiny_hub(saved):
    """A folder wins over a hub name, so these stand in for the models that recipes and docs name."""
    for name, family in {
        "distilbert/distilgpt2": "gpt2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "classifier",
        "distilbert/distilroberta-base": "bert",
        "sentence-transformers/all-MiniLM-L6-v2": "bert",
        "HuggingFaceTB/SmolLM2-135M-Instruct": "chat",
        "HuggingFaceTB/SmolVLM-256M-Instruct": "idefics3",
        "cross-encoder/nli-MiniLM2-L6-H768": "nli",
        "google/flan-t5-small": "t5",
        "google/flan-t5-base": "t5",
    }.items():
        os.makedirs(os.path.dirname(name), exist_ok=True)
        os.symlink(saved(family), name)
