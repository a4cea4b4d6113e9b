"""Every setting of a run as plain values, for Weights & Biases."""

import dataclasses
import inspect
import os
import re
from functools import partial
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger
from torch import nn

SECRET = re.compile(
    r"(?i)(^|[_-])((api)?key|secret|password|credentials?|auth(orization)?|headers|(hf|api|auth|access)_token)$|^token$"
)
URL = re.compile(r"(\w+://)(?:[^/\s]*@)?([^?\s]*)(?:\?\S*)?")  # Its user and its query may hold a password.
ROWS = ("train", "validation", "test", "predict")


class SettingsLogger(Callback):
    """Fills the config of each `WandbLogger`. A resumed run with nothing left to train leaves it as it was."""

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.log_hyperparams(settings_of(trainer))

    def on_validation_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.state.fn != "fit":
            self.on_train_start(trainer)

    on_test_start = on_validation_start


def settings_of(trainer: Any) -> dict[str, Any]:
    """Any Trainer, module and data module will do, since it reads what their constructors name."""
    module, data = trainer.lightning_module, trainer.datamodule
    model = _arguments(module) | {name: x for name, x in module.hparams.items() if x is not None}
    model["reward"] = dict(getattr(model.get("reward"), "parts", {}))
    model |= {name: value for name, value in module.saved_state().items() if name in ("tools", "environment", "agent")}
    for optimizer in trainer.optimizers[:1]:
        model["optimizer"] = {"class": type(optimizer).__name__} | optimizer.defaults
        model["lr"] = module.optimisers.given["rates"][0]
    sources = {name: _source(value) for name, value in getattr(data, "sources", {}).items() if name in ROWS}
    sources |= {f"max_{name}_rows": most for name, most in getattr(data, "max_rows", {}).items()}
    own = {"devices": trainer.num_devices, "callbacks": [type(callback).__name__ for callback in trainer.callbacks]}
    run = {name: x for name, x in _arguments(trainer).items() if isinstance(x, str | int | float | None)}
    run |= own | {name: type(getattr(trainer, name)).__name__ for name in ("strategy", "accelerator")}
    return _plain({"model": model, "data": _arguments(data) | sources, "trainer": run, "seed": module.seed})


def _arguments(thing: Any) -> dict[str, Any]:
    """Its class, and those arguments of its constructors that it keeps under their own names."""
    constructors = [vars(cls)["__init__"] for cls in type(thing).__mro__[:-1] if "__init__" in vars(cls)]
    names = [name for each in constructors if inspect.isfunction(each) for name in inspect.signature(each).parameters]
    found = {name: getattr(thing, name) for name in names if hasattr(thing, name)}
    return {"class": type(thing).__name__} | {name: x for name, x in found.items() if not inspect.ismethod(x)}


def _source(value: Any) -> Any:
    """The name of some data. Rows themselves are not settings."""
    if isinstance(value, dict):
        return {name: _source(item) for name, item in value.items()}
    return value if isinstance(value, str | os.PathLike | None) else type(value).__name__


def _plain(value: Any, depth: int = 0) -> Any:
    if isinstance(value, str | os.PathLike):
        return URL.sub(r"\1\2", str(value))
    if isinstance(value, int | float | None):
        return value
    if isinstance(value, partial):
        return _plain(value.func, depth)
    if inspect.isroutine(value) or isinstance(value, type):
        return value.__name__
    if depth > 6:
        return type(value).__name__
    if isinstance(value, dict):
        return {str(name): _plain(x, depth + 1) for name, x in value.items() if not SECRET.search(str(name))}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    ours = any(cls.__module__.startswith("lit_rl.") for cls in type(value).__mro__)
    if ours and (dataclasses.is_dataclass(value) or not isinstance(value, nn.Module)):
        return _plain(_arguments(value), depth)
    return getattr(value, "source", None) if ours else type(value).__name__
