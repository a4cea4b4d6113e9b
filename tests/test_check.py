import subprocess
import sys
from pathlib import Path

import pytest

from lit_rl.check import invariants, ranks, timing
from lit_rl.check.__main__ import main
from lit_rl.models import head

# What lit_rl installs, and torch, transformers, lightning and peft do not.
ABSENT = ["bitsandbytes", "datasets", "jsonargparse", "matplotlib", "pyarrow", "rapidfuzz", "wandb", "xxhash"]
ABSENT += ["jsonschema", "tenacity", "PIL"]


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
    assert all(text in done.stdout for text in ("nf4 was not checked", "Images were not checked", "memory plan"))


def test_a_peak_far_above_the_plan_fails_the_check():
    assert "9.00 GB, -10% from the peak" in "".join(timing.against_the_plan(timing.Measured(1, 10**10, 9 * 10**9)))
    with pytest.raises(ArithmeticError, match="25% above"):
        list(timing.against_the_plan(timing.Measured(1, 10**10, 8 * 10**9)))


def test_nf4_is_checked_where_bitsandbytes_is_installed(monkeypatch, capsys):
    monkeypatch.setattr(invariants, "CHECKS", {})
    assert main(["--families=gpt2", "--size=none", "--devices=1"]) == 0
    assert "export, nf4" in capsys.readouterr().out


@pytest.mark.parametrize("outcome", [0.5, ChildProcessError("NCCL error")])
def test_ranks_that_differ_or_crash_fail_the_check(monkeypatch, capsys, outcome):
    def errors(*_):
        if isinstance(outcome, Exception):
            raise outcome
        return [("fsdp2", "32-true", outcome, 1e-3)]

    for name in ("CHECKS", "NF4_CHECKS"):
        monkeypatch.setattr(invariants, name, {})
    monkeypatch.setattr(ranks, "errors", errors)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert main(["--size=none", "--devices=2"]) == 1
    assert ("fsdp2 (32-true): an error of 5.0e-01" if outcome == 0.5 else "NCCL error") in capsys.readouterr().out


@pytest.mark.parametrize(("factor", "printed"), [(1.2, "an error of 2.0e-01"), ("a", "TypeError at models/head.py:")])
def test_a_wrong_gradient_or_an_exception_fails_the_check(monkeypatch, capsys, factor, printed):
    monkeypatch.setattr(invariants, "CHECKS", {"gradient, SFT": invariants.CHECKS["gradient, SFT"]})
    monkeypatch.setattr(invariants, "NF4_CHECKS", {})
    monkeypatch.setattr(head, "_multiple", lambda *_: factor)
    assert main(["--families=gpt2", "--size=none"]) == 1
    assert f"FAILED gradient, SFT (gpt2, 32-true): {printed}" in capsys.readouterr().out
