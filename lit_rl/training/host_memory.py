"""What a run takes of a machine's main memory and disk. Only `lit-rl plan` needs these figures."""

from lit_rl.training.memory import PROCESS, Limits, Run, held, image_features, needed


def checkpoint_bytes(run: Run) -> float:
    """What trains, with its optimiser. A reference's copy of an adapter is saved too."""
    adapted = run.reference is run.model and run.model.whole.trained < run.model.whole.count / 2
    return run.trained * (1 + run.moments + adapted * run.narrow / 4) + 4 * (run.heads - run.trained_heads)


def host_bytes(run: Run, limits: Limits, resuming: bool = False) -> int:
    """One machine's memory. On a CPU that includes what `peaks` counts."""
    parts = held(run)
    # Each process loads its weights here, and Lightning brings them back with the optimiser when a fit ends.
    loaded = parts["weights"] + parts["reward models"]
    most = loaded + max(image_features(run), parts["optimiser"], resuming * checkpoint_bytes(run) / run.shares)
    if not run.devices.accelerator:
        most = max(most, *needed(run, limits))
    return int(run.devices.local * (most + PROCESS * (1 + 3 * run.devices.accelerator)))


def disk_bytes(run: Run, checkpoints: int) -> int:
    """The run folder at its largest. A new checkpoint is written beside the old, and shards are first joined."""
    export = run.trained if run.model.whole.trained < run.model.whole.count / 2 else 4 * run.model.whole.count
    files = checkpoints + bool(checkpoints) * (1 + run.devices.sharded)
    during = files * checkpoint_bytes(run) + run.served * 3 * export / 2
    return int(max(during, checkpoints * checkpoint_bytes(run) + export))
