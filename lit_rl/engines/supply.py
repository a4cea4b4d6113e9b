"""Where a fit's episodes come from when that is not the policy itself: from an engine, or from earlier weights.

One thread does two kinds of job, in the order in which each step gives them: switch to this step's weights, and
collect the episodes of the step `max_lag` ahead. So the episodes of step k come from the weights of step
max(k − max_lag, the fit's first step), whatever the timing. Anything else that samples first waits for that thread to
be idle, and then has the current weights.
"""

import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning import Callback, Trainer
from torch.nn.attention import sdpa_kernel

from lit_rl.engines.correction import with_own_log_probs
from lit_rl.engines.versions import Servers, Snapshots
from lit_rl.errors import require
from lit_rl.models.network import ATTENTION_KERNELS
from lit_rl.rollouts.engine import Engine
from lit_rl.runs.ranks import with_weights
from lit_rl.runs.signals import given_up_on_a_signal
from lit_rl.types import Batch, Prompts, Rollout
from lit_rl.user_code import cancel_started_by


@dataclass
class Order:
    """The episodes of a later step: what was asked for, at which step, and the seconds that each phase took."""

    prompts: Prompts
    settings: tuple[Any, ...]
    step: int
    rollout: Future[Rollout] = field(init=False)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))


class _Thread(threading.local):
    sampler: Any = None  # what stands in for the built-in sampler on this thread
    order: Order | None = None
    trains: bool = False


class Supply(Callback):
    """Lasts for one fit of an online algorithm. It is a callback because no other hook hears of an exception."""

    def __init__(self, module: Any) -> None:
        self.module, self._stopping, self._here = module, threading.Event(), _Thread()
        self._here.trains = True
        require(
            not module.max_lag or hasattr(module.trainer.datamodule, "batch_at"),
            "max_lag needs the prompts of later steps. Pass a TextDataModule to fit().",
        )
        served = isinstance(module.engine, Engine)
        self._source = Servers(module, module.engine, self._stopping) if served else Snapshots(module)
        self._thread, self._undo = ThreadPoolExecutor(1, "lit_rl rollouts"), ExitStack()
        self._thread_id = self._thread.submit(threading.get_ident).result()
        self._undo.callback(self._source.close)
        # PyTorch has one such setting for all threads, so one thread's pass would undo it during the other's.
        self._undo.enter_context(sdpa_kernel(ATTENTION_KERNELS))
        self._current: Any = None  # the sampler of the policy's weights, for as long as they have not changed
        self._orders: dict[int, Order | None] = {}
        self._due: tuple[Prompts | None, Order | None] = None, None
        module.trainer.callbacks.append(self)

    def begin_step(self, batch: Batch) -> None:
        """Publish the weights, and order the episodes that they are to sample. All ranks must call it."""
        trainer, step = self.module.trainer, self.module.global_step
        self._publish()
        if self.module.max_lag:
            end = min(step + self.module.max_lag + 1, max(trainer.estimated_stepping_batches, step + 1))
            for later in range(step, int(end)):
                if later not in self._orders:
                    prompts = batch.prompts if later == step else trainer.datamodule.batch_at(later).prompts
                    self._orders[later] = self._order(prompts, later) if prompts else None
        self._due = batch.prompts, self._orders.pop(step, None)

    def collect(self, prompts: Prompts, seed: Sequence[int], states: bool) -> Rollout:
        """The episodes that were ordered for these prompts, or else new ones, with the policy's present log-probs."""
        module, order = self.module, self._take(prompts, seed)
        if order:
            with module.timed("wait"):
                rollout = order.rollout.result()
            for phase, seconds in order.seconds.items():
                module.phase_seconds[phase] += seconds
        else:
            with module.timed("wait"):
                self._wait()
            with self._using(self._current):
                rollout = module.respond(prompts, module.sampling, module.group_size, seed)[0]
        lag = module.global_step - order.step if order else 0
        with module.timed("log_probs"):
            return with_own_log_probs(
                rollout, module.policy, module.micro_batches, module.sampling.temperature, states, lag
            )

    def sampler(self) -> Any:
        """What the calling thread samples with. None stands for the built-in sampler on the policy itself."""
        if self._here.order is None:
            require(
                self._here.trains or not self.module.max_lag,
                "A reward, an environment or a tool cannot sample from the policy while it trains. Set max_lag to 0.",
            )
            self._wait()  # Rewards and environments are never called from two rollouts at once.
        elif self._stopping.is_set():
            raise CancelledError
        return self._here.sampler

    @property
    def is_ahead(self) -> bool:
        """Whether the calling thread is collecting for a later step."""
        return self._here.order is not None

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """The time of collecting ahead is logged with the step that uses the episodes."""
        assert self._here.order is not None
        start = time.perf_counter()
        yield
        self._here.order.seconds[phase] += time.perf_counter() - start

    def _publish(self) -> None:
        with self.module.timed("publish"):
            self._current, switch = self._source.publish()
        self._thread.submit(switch)

    def _order(self, prompts: Prompts, step: int) -> Order:
        module, sampler, device = self.module, self._current, self.module.device
        settings = module.sampling, module.group_size, module.rollout_seed(step, 1)
        order = Order(prompts.to(device), settings, module.global_step)
        # Each thread has its own autocast, and its own current device.
        kind = device.type
        precision = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))

        def collect() -> Rollout:
            if self._stopping.is_set():
                raise CancelledError
            self._here.order = order
            with torch.accelerator.device_index(device.index), torch.no_grad(), precision, self._using(sampler):
                return module.respond(order.prompts, *settings)[0]

        order.rollout = self._thread.submit(collect)
        return order

    def _take(self, prompts: Prompts, seed: Sequence[int]) -> Order | None:
        """This step's order, if it is what is being asked for."""
        (given, order), self._due = self._due, (None, None)
        if order is None:
            return None
        same = prompts is given and prompts.origins == order.prompts.origins
        same = same and torch.equal(prompts.prompt_ids, order.prompts.prompt_ids)
        if same and order.settings == (self.module.sampling, self.module.group_size, seed):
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
    def _using(self, sampler: Any) -> Iterator[None]:
        outer, self._here.sampler = self._here.sampler, sampler
        try:
            yield
        finally:
            self._here.sampler = outer

    def on_before_backward(self, *_: Any) -> None:
        self._current = None

    def on_validation_epoch_start(self, *_: Any) -> None:
        self._current = None

    def on_validation_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if isinstance(self._source, Servers) and self._current is None:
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
            cancel_started_by(self._thread_id)
        self._thread.shutdown()
        self._undo.close()
        self.module.supply = None
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]

    on_train_end = on_exception = teardown = close
