import subprocess
import sys
from pathlib import Path

import pytest

from lit_rl.check import invariants
from lit_rl.check.__main__ import main
from lit_rl.models import head

# What lit_rl installs, and torch, transformers, lightning and peft do not.
ABSENT = ["bitsandbytes", "datasets", "jsonargparse", "matplotlib", "pyarrow", "rapidfuzz", "wandb", "xxhash"]
ABSENT += ["jsonschema", "tenacity"]


def test_the_check_passes_with_only_four_libraries():
    script = f"""
import importlib.metadata as metadata, runpy, sys, tests
find = metadata.Distribution.from_name
metadata.Distribution.from_name = lambda name: find("absent" if name in {ABSENT} else name)
sys.modules.update(dict.fromkeys({ABSENT}))
runpy.run_module("lit_rl.check", run_name="__main__")
"""
    command = [sys.executable, "-c", script, "--families=gpt2", "--size=3M"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(text in done.stdout for text in (*invariants.CHECKS, "bf16-mixed", "times as fast", "All passed"))


@pytest.mark.parametrize(("factor", "printed"), [(1.2, "an error of 2.0e-01"), ("a", "TypeError at models/head.py:")])
def test_a_wrong_gradient_or_an_exception_fails_the_check(monkeypatch, capsys, factor, printed):
    monkeypatch.setattr(invariants, "CHECKS", {"gradient, SFT": invariants.CHECKS["gradient, SFT"]})
    monkeypatch.setattr(head, "_multiple", lambda *_: factor)
    assert main(["--families=gpt2", "--size=none"]) == 1
    assert f"FAILED gradient, SFT (gpt2, 32-true): {printed}" in capsys.readouterr().out
