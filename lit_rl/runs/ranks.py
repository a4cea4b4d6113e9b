"""The one way in which ranks exchange anything but gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist
from lightning import Trainer

from lit_rl.errors import EngineError, RewardError, UsageError

T = TypeVar("T")


def gather(trainer: Trainer, compute: Callable[[], T]) -> list[T]:
    """Every rank's `compute()`, in rank order. If it raises on one rank, all raise, so that none waits."""
    if trainer.world_size == 1 or getattr(trainer.strategy, "is_alone", False):
        return [compute()]
    result, failure = None, None
    try:
        result = share_of_one_rank(compute)
    except (Exception, SystemExit) as error:
        failure = error
    if (shards := getattr(trainer.strategy, "shards", None)) is not None:
        shards.serve()
    kind = next((k for k in (RewardError, EngineError, UsageError, SystemExit) if isinstance(failure, k)), RuntimeError)
    message = f"{type(failure).__name__}: {failure}" if kind is RuntimeError else str(failure)
    report = failure.code if isinstance(failure, SystemExit) else f"On rank {trainer.global_rank}: {message}"
    outcomes: list[Any] = [None] * trainer.world_size
    dist.all_gather_object(outcomes, (result, None if failure is None else kind(report)))
    if failure := failure or next((reported for _, reported in outcomes if reported), None):
        vars(failure)["on_all_ranks"] = True
        raise failure
    return [result for result, _ in outcomes]


def share_of_one_rank(compute: Callable[[], T]) -> T:
    """While this is on the stack, a signal's handler may raise: `gather` will tell the other ranks."""
    return compute()


def store() -> Any:
    """Where ranks can leave word for each other without waiting, as they would in a collective."""
    assert dist.group.WORLD is not None
    return dist.group.WORLD.get_group_store()


@contextmanager
def alone(trainer: Any) -> Iterator[None]:
    """The other ranks cannot be reached, so `gather` returns this rank's part only."""
    trainer.strategy.is_alone = True
    try:
        yield
    finally:
        trainer.strategy.is_alone = False


@contextmanager
def in_pass(trainer: Any) -> Iterator[None]:
    """For work whose collectives an exception leaves half done. The mark then stays, and no others must follow."""
    trainer.strategy.in_pass = True
    yield
    trainer.strategy.in_pass = False


def is_in_pass(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "in_pass", False)


def is_sharded(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "shards", None) is not None


def with_weights(trainer: Trainer, action: Callable[[], T]) -> T:
    """Run something that uses the module's weights, which a sharding strategy must first gather."""
    strategy: Any = trainer.strategy
    if not is_sharded(trainer):
        return action()

    def caught() -> Any:
        try:
            return action()
        except (Exception, SystemExit) as error:
            if not hasattr(error, "on_all_ranks") and trainer.world_size > 1:
                raise
            return error  # Let FSDP end its pass, so that the run can be saved.

    with in_pass(trainer):
        result = strategy.with_weights(caught)
    if isinstance(result, BaseException):
        raise result
    return result


def on_first_rank(trainer: Trainer, action: Callable[[], T]) -> T:
    """Run `action` on rank 0 alone. All ranks wait for it, and share its result or its error."""
    results: list[Any] = gather(trainer, lambda: action() if trainer.is_global_zero else None)
    return results[0]


def total(parts: list[dict[str, float]]) -> dict[str, float]:
    """Add up numbers by name. A name need not be in every part."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: sum(part.get(name, 0.0) for part in parts) for name in names}
