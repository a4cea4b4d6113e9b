"""Writes a checkpoint in one piece."""

from pathlib import Path
from typing import Any

import torch
from lightning import Trainer

from lit_rl.internals import whole_checkpoint
from lit_rl.runs.folder import replacing
from lit_rl.runs.ranks import on_first_rank


def save(trainer: Trainer, path: Path) -> str:
    """All ranks must call it. Trainer.save_checkpoint would use the temporary folder, and hide a PermissionError."""
    checkpoint = whole_checkpoint(trainer)
    on_first_rank(trainer, lambda: write(checkpoint, path))
    return str(path)


def write(checkpoint: dict[str, Any], path: Path) -> None:
    with replacing(path) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # PyTorch buries a full disk under an error of its own.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
