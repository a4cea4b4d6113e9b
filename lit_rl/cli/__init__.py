"""The command line. `--help` and `recipes` answer before PyTorch is imported."""

import gc
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from lit_rl import __version__
from lit_rl.errors import RewardError, UsageError

__all__ = ["main"]

# Each command's module in this package, and its line in the help.
COMMANDS = {
    "fit": ("app", "train, then export"),
    "validate": ("app", "evaluate on the validation data"),
    "test": ("app", "evaluate on the test data"),
    "predict": ("predict", "respond to prompts, and score the responses"),
    "compare": ("compare", "say whether one model is better than another, and what got worse"),
    "preview": ("preview", "show what fit would train on, and train nothing"),
    "plan": ("plan", "say how much memory fit would take, without loading weights"),
    "export": ("export", "write a folder that transformers or peft loads"),
    "report": ("report", "draw one or more runs in one HTML file"),
    "recipes": ("recipes", "list the recipes, or print one"),
}


def main(args: Sequence[str] | None = None) -> None:
    """Run `lit-rl` with these arguments, or with the process's own."""
    try:
        try:
            _run(*list(sys.argv[1:] if args is None else args) or ["--help"])
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would flush again as it exits.
        raise SystemExit(1) from None


def _run(command: str, *rest: str) -> None:
    if command in ("-h", "--help", "--version"):
        print(f"lit-rl {__version__}" if command == "--version" else _help())
        return
    if command not in COMMANDS:
        _fail(f"There is no command {command!r}. Choose one of {', '.join(COMMANDS)}.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # Last, so that a file of the user's cannot shadow a library.
    try:
        _imported(f"lit_rl.cli.{COMMANDS[command][0]}").run(command, list(rest))
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, UsageError):
            cause = cause.__cause__
        if cause is None:
            raise
        frames = traceback.extract_tb(cause.__cause__.__traceback__) if cause.__cause__ else []
        where = f"\nIt raised at {frames[-1].filename}, line {frames[-1].lineno}." if frames else ""
        _fail(f"{cause}{where if isinstance(cause, RewardError) else ''}")


def _imported(name: str) -> ModuleType:
    """The libraries make a million objects that last until the end, so the garbage collector is kept away from them.

    It would otherwise spend seconds on them while they load, and again as the process ends.
    """
    if "torch" in sys.modules or not gc.isenabled():  # The process is another program's.
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _fail(message: str) -> None:
    from lit_rl.terminal import visible

    print(f"error: {visible(message)}", file=sys.stderr)
    raise SystemExit(2)


def _help() -> str:
    commands = "\n".join(f"  {name:10}{line}" for name, (_, line) in COMMANDS.items())
    return f"""usage: lit-rl COMMAND [options]

Tune language models from rewards.

{commands}

  lit-rl fit --config quickstart     a first run
  lit-rl fit --help                  a command's options
  lit-rl fit --model.help GRPO       an algorithm's; likewise --data.help TextDataModule"""
