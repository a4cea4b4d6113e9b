"""Callbacks. The command line adds all but `WandbTables` by itself; in Python, pass them to the Trainer."""

from lit_rl.callbacks.checkpoints import SafeCheckpoint
from lit_rl.callbacks.health import HealthMonitor
from lit_rl.callbacks.metrics_file import MetricsLogger
from lit_rl.callbacks.progress import StepProgressBar
from lit_rl.callbacks.samples import SampleLogger
from lit_rl.callbacks.wandb_tables import WandbTables

__all__ = ["HealthMonitor", "MetricsLogger", "SafeCheckpoint", "SampleLogger", "StepProgressBar", "WandbTables"]
