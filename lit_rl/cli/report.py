import importlib.util
from argparse import ArgumentParser
from pathlib import Path

from lit_rl.errors import require
from lit_rl.runs.folder import replacing


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser("lit-rl report", description="Draw runs, finished or not, in one HTML file.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run folders")
    parser.add_argument("--output", type=Path, help="by default report.html in the first run folder")
    given = parser.parse_args(args)
    require(
        importlib.util.find_spec("matplotlib"),
        "Reports need matplotlib. Install lit_rl's `report` extra: pip install '.[report]'.",
    )
    from lit_rl.runs.report import report

    page, output = report([run.expanduser() for run in given.runs]), given.output or given.runs[0] / "report.html"
    with replacing(output.expanduser()) as file:
        file.write(page.encode())
    print(f"Wrote {output}")
