"""The way out when a user's call holds the main thread in code that no signal can interrupt, such as a query."""

import os
import sys
import warnings

from lightning import LightningModule

from lit_rl.errors import UsageError
from lit_rl.runs.rescue import Rescue
from lit_rl.training.lightning_habits import running_fit


def save_and_exit(module: object, error: UsageError) -> None:
    """From another thread. No exception can reach the main one, so the process ends without unwinding it."""
    trainer = running_fit(module)
    if trainer is None or not isinstance(module, LightningModule):
        warnings.warn(str(error), stacklevel=1)
        return
    try:
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Rescue):
                callback.on_exception(trainer, module, error)
        print(error, file=sys.__stderr__, flush=True)  # The call may have captured the usual one.
    finally:
        os._exit(1)
