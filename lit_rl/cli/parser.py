"""An argument parser whose errors are short, and say what to change."""

import inspect
import re
from typing import Any, NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from lit_rl import VLLM, algorithms, datamodules, rewards
from lit_rl.misnamed import closest

# Importing a class lets it go by its short name.
IMPORTED = [VLLM, *(getattr(home, name) for home in (algorithms, datamodules, rewards) for name in home.__all__)]
# jsonargparse reports each type that a value was tried as.
NOISE = re.compile(
    r"Does not validate|Subtypes:|Errors:|Given value( type|: N)|Expected a <class '(None|list)"
    r"|Expected a path but|Type collections\.abc\.Callable"
)
BAD_IMPORT = re.compile("No module named|has no attribute|Unexpected import path|dot import path")
IMPORT_MEND = "Name your own function or class as module.name: `my_rewards.brief` is `brief` in ./my_rewards.py."


class Parser(LightningArgumentParser):
    def print_usage(self, *args: Any, **kwargs: Any) -> None:
        """An error is easier to find without sixty lines of usage above it."""

    def error(self, message: str, *args: Any, **kwargs: Any) -> NoReturn:
        lines = [line for line in (part.strip(" -") for part in message.splitlines()) if line and not NOISE.match(line)]
        super().error("\n  ".join(dict.fromkeys(lines + _mends(message))), *args, **kwargs)


def _mends(message: str) -> list[str]:
    if choices := re.search(r"Expected a typing.Literal\[(.*?)\]", message):
        return [f"Choose one of {choices[1]}."]
    if unknown := re.search(r"(?:Option '|unrecognized arguments: --)([\w.]+)", message):
        return [*_suggestions(unknown[1].rpartition(".")[2]), "`lit-rl fit --model.help GRPO` lists a class's options."]
    return [IMPORT_MEND] if BAD_IMPORT.search(message) else []


def _suggestions(name: str) -> list[str]:
    flags = {
        parameter: f"--{group}.{parameter}"
        for group, package in (("data", datamodules), ("model", algorithms))
        for class_name in package.__all__
        for parameter in inspect.signature(getattr(package, class_name)).parameters
    }
    meant = closest(name, flags)
    return [f"Did you mean {flags[meant]}?"] if meant else []
