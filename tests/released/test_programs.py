"""Each folder is named after a release. It holds a program for that release, and the results that it gave there."""

import json
import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("program", sorted(Path(__file__).parent.glob("*/program.py")), ids=lambda p: p.parent.name)
def test_it_gives_the_same_results(program, cli, tiny_hub):
    runpy.run_path(str(program), run_name="__main__")
    found, expected = (json.loads(Path(folder, "results.json").read_text()) for folder in (".", program.parent))
    assert found["texts"] == expected["texts"]
    assert found["numbers"] == pytest.approx(expected["numbers"], rel=1e-3, abs=1e-4)
