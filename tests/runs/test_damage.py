"""Files that were cut short, and disks that take no more."""

import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import lit_rl
from lit_rl import UsageError
from lit_rl.datamodules.serving.store import cached
from tests import tiny


@contextmanager
def full_after(size):
    """The system itself refuses to let a file grow past `size`, so each library fails in its own way."""
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_each_truncated_file_of_an_export_is_named_as_damage(saved, lora):
    tiny.module("PPO", source=saved("gpt2"), lora=lora).export("out")
    files = {file: data for file, data in contents("out").items() if file.suffix in (".json", ".safetensors")}
    del files[Path("out/generation_config.json")]  # transformers makes up for it from the model's config
    for file, data in files.items():
        file.write_bytes(data[: len(data) // 2])
        with pytest.raises(UsageError, match="out.* is truncated or damaged"):
            lit_rl.load("out")
        file.write_bytes(data)
    assert len(files) >= 6
    Path("out/heads.safetensors").unlink()
    with pytest.raises(UsageError, match="lacks heads.safetensors"):
        lit_rl.load("out")


@pytest.mark.parametrize("size", [0, 2000, 50_000])
def test_a_full_disk_leaves_the_earlier_export_whole(size):
    module = tiny.module("PPO", lr=1e-2)
    module.export("out")
    before, weights = contents("."), tiny.weights(module)
    tiny.fit(module)
    with pytest.raises(UsageError, match="Could not write .*out.*Free some space"), full_after(size):
        module.export("out")
    assert contents(".") == before
    assert torch.equal(tiny.weights(lit_rl.load("out")), weights)


def test_a_cache_that_cannot_be_written_is_named_and_can_still_be_read(monkeypatch):
    def write(folder):
        (folder / "rows").write_text("some")

    first = cached("old", write)
    with full_after(0):
        assert cached("old", write) == first
        with pytest.raises(UsageError, match="data cache in .*cache.*LIT_RL_CACHE"):
            cached("new", write)
    assert not (first.parent / "new").exists()
    monkeypatch.setenv("LIT_RL_CACHE", str(first / "rows" / "below a file"))
    with pytest.raises(UsageError, match="set LIT_RL_CACHE to a folder that you can write to"):
        cached("new", write)
