"""What the arguments leave unsaid: a recipe's file, and the settings of the run that a checkpoint is from."""

import json
import os
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from lit_rl.errors import require
from lit_rl.loading import locate, stored_class
from lit_rl.recipes import recipes
from lit_rl.runs.checkpoint import accepted_arguments
from lit_rl.runs.folder import BEST, CONFIG, LAST
from lit_rl.runs.manifest import check_format

# Stands for a model that came as an object, which the checkpoint itself holds.
STORED = "<stored>"
ALIASES = {"last": LAST, "best": BEST}
TEXT_FLAG = re.compile(r"--(model|data)\.(?:init_args\.)?(\w*template|\w+_prompt|mask_token)(?:=(.*))?", re.DOTALL)


def run_folder_of(found: Path) -> Path | None:
    """The run folder around a checkpoint or an export, if the command line made it."""
    folder = found.parent.parent if found.is_file() else found.parent
    return folder if (folder / CONFIG).is_file() else None


def complete(args: list[str]) -> list[str]:
    args = list(_with_text_as_text(_with_stored_settings(args)))
    for flag, name in pairwise(args):
        if flag in ("--config", "-c") and os.path.isfile(name):
            with open(name, "rb") as file:
                if stamp := re.match(rb"# lit_rl config, format (\d+)", file.readline()):
                    check_format({"format_version": int(stamp[1])}, name)
    return args


def checkpoint_flag(args: list[str]) -> str | None:
    """A saved config says `ckpt_path: null`, which must not cancel a `--ckpt_path` that stands before it."""
    path = _value(args, "--ckpt_path")
    return None if path == "null" else path


def _with_text_as_text(args: list[str]) -> Iterator[str]:
    """The parser reads every value as YAML, and would take `q: {prompt}` for a dict. Inside JSON it stays a string."""
    rest = iter(args)
    for arg in rest:
        flag = TEXT_FLAG.fullmatch(arg)
        text = flag and (next(rest, None) if flag[3] is None else flag[3])
        if flag is None or text is None:
            yield arg
        elif _reads_as_structure(text):
            yield f"--{flag[1]}={json.dumps({'init_args': {flag[2]: text}}, ensure_ascii=False)}"
        else:
            yield f"--{flag[1]}.{flag[2]}={text}"


def _reads_as_structure(text: str) -> bool:
    try:
        return isinstance(yaml.safe_load(text), dict | list)
    except yaml.YAMLError:
        return False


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
