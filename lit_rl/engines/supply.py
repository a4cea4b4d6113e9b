"""Where a fit's episodes come from when that is not the policy itself: from an engine, or from earlier weights.

One thread does two kinds of job, in the order in which each step gives them: switch to this step's weights, and
collect the episodes of the step `max_lag` ahead. So the episodes of step k come from the weights of step
max(k − max_lag, the fit's first step), whatever the timing. Anything else that samples first waits for that thread to
be idle, and then has the current weights.

The thread is handed a finished `Collector`, and reads nothing of the module. The collector samples through the `sample`
hook, as users expect.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from lightning import Callback, Trainer
from torch.nn.attention import sdpa_kernel

from lit_rl.engines.correction import correction_metrics, with_own_log_probs
from lit_rl.engines.versions import Servers, Snapshots
from lit_rl.errors import require
from lit_rl.models.network import ATTENTION_KERNELS
from lit_rl.rollouts.engine import Engine
from lit_rl.runs.ranks import with_weights
from lit_rl.runs.signals import given_up_on_a_signal
from lit_rl.sampling import Sampling
from lit_rl.sampling.sampler import Samples
from lit_rl.training.clock import Clock
from lit_rl.training.gathering import GlobalRollout
from lit_rl.training.needs import batches_of
from lit_rl.training.source import RolloutSource, Seed
from lit_rl.types import Batch, Prompts, Rollout
from lit_rl.user_code import cancel_started_by


@dataclass
class Order:
    """The episodes of a later step: what was asked for, at which step, and how long each phase took."""

    prompts: Prompts
    settings: tuple[Sampling, int, Seed]
    step: int
    clock: Clock
    rollout: Future[Rollout]


class _Thread(threading.local):
    sampler: Samples | None = None  # what stands in for the built-in sampler on this thread


class Supply(RolloutSource, Callback):
    """Stands in for a module's `usual` source for one fit. It is a callback, as no other hook hears of an exception."""

    def __init__(self, usual: RolloutSource, engine: Engine | None, max_lag: int) -> None:
        if isinstance(usual, Supply):  # Another callback raised before this one could hear that its fit had ended.
            usual.close(usual.owner.trainer)
            usual = usual.usual
        super().__init__(usual.owner, usual.rules)
        self.usual: RolloutSource = usual
        self.max_lag = max_lag
        self._stopping, self._here = threading.Event(), _Thread()
        self._versions = Servers(self.owner, engine, self._stopping, self._wait) if engine else Snapshots(usual)
        self._thread, self._undo = ThreadPoolExecutor(1, "lit_rl rollouts"), ExitStack()
        self._trains, self._collects = threading.get_ident(), self._thread.submit(threading.get_ident).result()
        self._undo.callback(self._versions.close)
        # PyTorch has one such setting for all threads, so one thread's pass would undo it during the other's.
        self._undo.enter_context(sdpa_kernel(ATTENTION_KERNELS))
        self._current: Samples | None = None  # of the policy's weights, for as long as they have not changed
        self._orders: dict[int, Order | None] = {}
        self._due: tuple[Prompts | None, Order | None] = None, None
        self.owner.trainer.callbacks.append(self)  # type: ignore[attr-defined]

    def __reduce__(self) -> Any:
        """A copy of the module, such as a callback may take, samples for itself."""
        return RolloutSource, (self.owner, self.rules)

    def gather(self, batch: Batch, roll: Callable[[Prompts], Rollout], tries: int, with_kl: bool) -> GlobalRollout:
        """First publish the weights, and order the episodes that they are to sample."""
        trainer, step = self.owner.trainer, self.owner.global_step
        self._publish()
        end = min(step + self.max_lag + 1, max(trainer.estimated_stepping_batches, step + 1))
        for later in range(step, int(end)) if self.max_lag else ():
            if later not in self._orders:
                prompts = batch.prompts if later == step else batches_of(trainer).batch_at(later).prompts
                self._orders[later] = self._order(prompts, later) if prompts else None
        self._due = batch.prompts, self._orders.pop(step, None)
        rollouts = super().gather(batch, roll, tries, with_kl)
        return replace(rollouts, metrics=correction_metrics(rollouts.whole, self.owner.importance_cap))

    def for_training(self, prompts: Prompts, states: bool, entropy: bool = False) -> Rollout:
        """The episodes that were ordered for these prompts, or else new ones, with the policy's present log-probs."""
        owner, settings = self.owner, (self.owner.sampling, self.owner.group_size, self._next_seed())
        order = self._take(prompts, settings)
        with owner.clock("wait"):
            order.rollout.result() if order else self._wait()
        if order:
            rollout, lag = order.rollout.result(), owner.global_step - order.step
            for phase, seconds in order.clock.seconds.items():
                owner.clock.seconds[phase] += seconds
        else:
            with self._using(self._current):
                rollout, lag = self.play(prompts, *settings), 0
        with owner.clock("log_probs"):
            temperature = owner.sampling.temperature
            score = partial(
                with_own_log_probs, rollout, owner.policy, owner.micro_batches, temperature, states, lag, entropy
            )
            return owner.room.attempt(rollout, score)

    @property
    def sampler(self) -> Samples:
        """What the calling thread samples with."""
        if threading.get_ident() != self._collects:
            require(
                threading.get_ident() == self._trains or not self.max_lag,
                "A reward, an environment or a tool cannot sample from the policy while it trains. Set max_lag to 0.",
            )
            self._wait()  # Rewards and environments are never called from two rollouts at once.
        elif self._stopping.is_set():
            raise CancelledError
        return self._here.sampler or self.usual.built_in

    def _publish(self) -> None:
        with self.owner.clock("publish"):
            self._current = self._versions.publish(self._thread.submit)

    def _order(self, prompts: Prompts, step: int) -> Order:
        owner, sampler, clock, device = self.owner, self._current, Clock(), self.owner.policy.device
        prompts, settings = prompts.to(device), (owner.sampling, owner.group_size, self.seed(step, 1))
        collector = self.collector(clock, step)
        # Each thread has its own autocast, and its own current device.
        kind = device.type
        precision = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))

        def collect() -> Rollout:
            with (
                torch.accelerator.device_index(device.index),
                precision,
                self._using(sampler),
                self.sampler.session(turns=self.rules.interactive, states=False),
            ):
                return collector.collect(prompts, *settings)

        return Order(prompts, settings, owner.global_step, clock, self._thread.submit(collect))

    def _take(self, prompts: Prompts, settings: tuple[Sampling, int, Seed]) -> Order | None:
        """This step's order, if it is what is being asked for."""
        (given, order), self._due = self._due, (None, None)
        if order is None:
            return None
        same = prompts is given and prompts.origins == order.prompts.origins
        if same and torch.equal(prompts.prompt_ids, order.prompts.prompt_ids) and order.settings == settings:
            return order
        warnings.warn(
            "A step's prompts or sampling settings have changed since its episodes were collected ahead, so they are "
            "collected again. If that happens at every step, set max_lag to 0.",
            stacklevel=1,
        )
        return None

    def _wait(self) -> None:
        self._thread.submit(lambda: None).result()

    @contextmanager
    def _using(self, sampler: Samples | None) -> Iterator[None]:
        outer, self._here.sampler = self._here.sampler, sampler
        try:
            yield
        finally:
            self._here.sampler = outer

    def on_before_backward(self, *_: Any, **__: Any) -> None:
        self._current = None

    on_validation_epoch_start = on_before_backward

    def on_validation_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if isinstance(self._versions, Servers) and self._current is None:
            with given_up_on_a_signal(trainer, validation=True):
                with_weights(trainer, self._publish)
        self._here.sampler = self._current

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._here.sampler = None

    def close(self, trainer: Any, *_: Any, **__: Any) -> None:
        """End the thread, and drop what was collected ahead. A resumed run collects it again."""
        if self._stopping.is_set():
            return
        self._stopping.set()
        for order in filter(None, self._orders.values()):
            order.rollout.cancel()
        idle = self._thread.submit(lambda: None)
        while wait([idle], timeout=1).not_done:  # A reward may be waiting for a service that is down.
            cancel_started_by(self._collects)
        self._thread.shutdown()
        self._undo.close()
        self.owner.source = self.usual
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]

    on_train_end = on_exception = teardown = close
