"""Runs the example scripts, and each page's `python` and `sh` blocks in order, on tiny models.

A block that opens with a file name is saved.
"""

import re
import runpy
import shlex
import sys
from pathlib import Path

import lightning as L
import pytest

from tests import rows, tiny

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if re.search("```(python|sh)\n", page.read_text(encoding="utf-8"))
]


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    start = L.Trainer.fit

    def fit(trainer, *args, **kwargs):
        trainer.fit_loop.epoch_loop.max_steps = 2
        start(trainer, *args, **kwargs)
        assert trainer.global_step > 0

    monkeypatch.setattr(L.Trainer, "fit", fit)
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_code_blocks(page, cli, tiny_hub, monkeypatch):
    monkeypatch.setenv("WANDB_CACHE_DIR", "wandb")
    Path("prompts.csv").write_text("\n".join(["prompt", *tiny.PROMPTS]))
    Path("callbacks.py").write_text("raise ImportError('A project has its own callbacks.py.')")
    files = {"transcripts": rows.CHATS, "pairs": rows.PAIRS, "scored": tiny.SCORED}
    for name, data in (files | {"solutions": rows.SOLUTIONS, "problems": rows.PROBLEMS}).items():
        rows.save(f"{name}.jsonl", data)
    names = {"__name__": "page"}
    monkeypatch.syspath_prepend(".")
    for language, code in re.findall(r"(?s)```(\w*)\n(.*?)```", page.read_text(encoding="utf-8")):
        if file := re.match(r"# (\w+\.(py|yaml))\n", code):
            Path(file[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert program == "lit-rl"
                cli(*arguments)


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("chat_with_lora", r"'role': 'assistant'"),
        ("steer_with_ilql", r"guidance 4: \d+ of 32"),
        ("own_task", r"(?s)(\d+ of \d+ are wrong.*){2}"),
    ],
)
def test_example_scripts(script, printed, tiny_hub, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{script}.py"), run_name="__main__")
    assert re.search(printed, capsys.readouterr().out)
