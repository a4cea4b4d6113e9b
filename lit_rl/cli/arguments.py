"""What the arguments leave unsaid: a recipe's file, and the settings of the run that a checkpoint is from."""

import json
import os
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

from lit_rl.errors import require
from lit_rl.loading import locate, stored_class
from lit_rl.recipes import recipes
from lit_rl.runs.checkpoint import accepted_arguments
from lit_rl.runs.folder import BEST, CONFIG, LAST
from lit_rl.runs.manifest import check_format

# Stands for a model that came as an object, which the checkpoint itself holds.
STORED = "<stored>"
ALIASES = {"last": LAST, "best": BEST}


def run_folder_of(found: Path) -> Path | None:
    """The run folder around a checkpoint or an export, if the command line made it."""
    folder = found.parent.parent if found.is_file() else found.parent
    return folder if (folder / CONFIG).is_file() else None


def complete(args: list[str]) -> list[str]:
    args = _with_stored_settings(args)
    for flag, name in pairwise(args):
        if flag in ("--config", "-c") and os.path.isfile(name):
            with open(name, "rb") as file:
                if stamp := re.match(rb"# lit_rl config, format (\d+)", file.readline()):
                    check_format({"format_version": int(stamp[1])}, name)
    return args


def _with_stored_settings(args: list[str]) -> list[str]:
    """Stored settings go first, so that those on the command line win."""
    args = [part for arg in args for part in (arg.split("=", 1) if arg.startswith(("--config=", "-c=")) else [arg])]
    args = [_config_file(arg) if i and args[i - 1] in ("--config", "-c") else arg for i, arg in enumerate(args)]
    first = ["--data=lit_rl.datamodules.TextDataModule"]
    path, root = _value(args, "--ckpt_path"), _value(args, "--trainer.default_root_dir")
    if path is None or _value(args, "--config", "-c", "--model") is not None:
        return first + args
    if path in ALIASES:
        require(root, f"--ckpt_path {path} needs the run folder. Give it as --ckpt_path, or repeat the whole command.")
        folder = Path(str(root)).expanduser()
        require((folder / CONFIG).is_file(), f"{folder} holds no run yet. Give --config or --model to start one.")
        return ["--config", str(folder / CONFIG), *args]
    found = locate(path)
    if run := run_folder_of(found):
        return ["--config", str(run / CONFIG), f"--trainer.default_root_dir={run}", *args]
    cls, manifest = stored_class(found)
    arguments: dict[str, Any] = accepted_arguments(cls, manifest)
    arguments.pop("trust_remote_code", None)
    arguments[cls.network_argument] = arguments.get(cls.network_argument) or STORED
    model = {"class_path": f"{cls.__module__}.{cls.__qualname__}", "init_args": arguments}
    return [*first, "--model", json.dumps(model), *args]


def _value(args: list[str], *flags: str) -> str | None:
    """The last value given to any of these flags."""
    values = [after for arg, after in pairwise(args) if arg in flags]
    values += [arg.partition("=")[2] for arg in args if "=" in arg and arg.partition("=")[0] in flags]
    return values[-1] if values else None


def _config_file(name: str) -> str:
    if "{" in name or "\n" in name or (Path(name).expanduser().exists() and not Path(name).is_dir()):
        return name
    if (Path(name) / CONFIG).is_file() and name not in recipes():
        return str(Path(name) / CONFIG)
    require(name in recipes(), f"{name} is neither a file nor a recipe. The recipes are {', '.join(recipes())}.")
    return str(recipes()[name])
