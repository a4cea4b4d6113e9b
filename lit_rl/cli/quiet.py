"""Keeps the terminal for what concerns the run."""

import logging
import sys
import warnings
from typing import Any

import transformers
from tqdm.auto import tqdm

from lit_rl.terminal import visible

# Warnings from libraries about things that lit_rl does on purpose, or that a user cannot change.
NOISE = (
    r".*LeafSpec",
    r".*but have no logger configured",
    r".*have been deprecated .* jsonargparse|.*jsonargparse.*deprecat",
    r"Input and output embeddings are no longer tied",
)
# The same for log lines. lit_rl itself checks which of a model's weights were loaded.
CHATTER = ("Tip:", "TPU available", "LOAD REPORT", "The tied weights mapping")


def quieten() -> None:
    transformers.logging.disable_progress_bar()
    for pattern in NOISE:
        warnings.filterwarnings("ignore", pattern)
    warnings.showwarning = _show
    for name in ("lightning.pytorch.utilities.rank_zero", "transformers.modeling_utils"):
        logging.getLogger(name).addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    return not any(part in record.getMessage() for part in CHATTER)


def _show(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    tqdm.write(f"warning: {visible(str(message))}", file=sys.stderr)
