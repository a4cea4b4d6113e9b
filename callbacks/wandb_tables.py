import os
from collections import defaultdict
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_warn

from lit_rl.callbacks.samples import first_of_each
from lit_rl.errors import require_at_least
from lit_rl.terminal import as_text

MAX_CHARACTERS = 2000


class WandbTables(Callback):
    pass
