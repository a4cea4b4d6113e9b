"""The shared step. One Lightning step is one batch, with all of its updates and their micro-batches.

This stays within Lightning's automatic optimisation, which keeps the Trainer's clipping, precision,
schedulers and DDP: `optimizer_step` runs Lightning's closure once per micro-batch, and `training_step`
returns that micro-batch's loss.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from torch import Tensor

from lit_rl.errors import UsageError
from lit_rl.internals import current_hook, forget_metric
from lit_rl.models.network import Network
from lit_rl.runs.ranks import gather, in_pass, is_sharded, total, with_weights
from lit_rl.runs.shards import whole
from lit_rl.runs.signals import Listener, given_up_on_a_signal
from lit_rl.training.batching import micro_batches
from lit_rl.training.checks import check_accumulation, check_batch
from lit_rl.types import Batch, Rows, Sample, UpdatePart


@dataclass
class Update:
    """One optimiser step: this rank's rows, if any, and the counts over all ranks."""

    rows: Rows | None
    tokens: int
    sequences: int
    first: bool = True

    @property
    def totals(self) -> dict[str, Any]:
        return {"total_tokens": self.tokens, "total_sequences": self.sequences}


class _Pass(NamedTuple):
    """The forward and backward pass that `training_step` is to make next."""

    rows: Rows | None  # a micro-batch, unless this rank has none left
    update: Update
    last: bool  # of its update, so that the ranks exchange their gradients
    borrowed: Rows | None  # A sharded rank that has no rows must still make a pass. It takes these, with a weight of 0.


class Step(LightningModule):
    """Runs updates. Subclasses say what they are (`plan`) and what they cost (`forward_pass`, `loss`)."""

    whole_groups = True  # whether a micro-batch must hold all of a group, as a loss on pairs needs

    def __init__(self, micro_batch_size: int | None, micro_batch_tokens: int | None) -> None:
        super().__init__()
        self.micro_batch_size, self.micro_batch_tokens = micro_batch_size, micro_batch_tokens
        self.skipped_updates = 0
        # For callbacks: the latest step's or evaluation's responses from all ranks, and its metrics.
        self.samples: list[Sample] = []
        self.latest_metrics: dict[str, float] = {}
        self.batch_metrics: dict[str, float] = {}  # what `plan` has found out about the batch, to be logged with it
        self._reported: dict[str, set[str]] = {}
        self.finished_steps = 0
        self.recent_skips: deque[bool] = deque(maxlen=20)  # for each of the latest updates, whether it was skipped
        self.listener: Listener | None = None  # while a SafeCheckpoint handles signals
        self._updates: Iterable[Update] = ()
        self._current: _Pass | None = None
        self._sums: dict[str, Any] = defaultdict(float)  # each metric, over the current update's micro-batches
        self.phase_seconds: dict[str, float] = defaultdict(float)

    @property
    def network(self) -> Network:
        raise NotImplementedError

    def plan(self, batch: Batch) -> Iterable[Update]:
        """The updates that a batch makes. Every rank must return the same number."""
        rows = batch.rows
        counts = gather(self.trainer, lambda: (rows.actions, len(rows)) if rows else (0, 0))
        tokens, sequences = map(sum, zip(*counts, strict=True))
        return [Update(rows, tokens, sequences)]

    def forward_pass(self, rows: Any, update: Update) -> UpdatePart:
        raise NotImplementedError

    def loss(self, batch: Any) -> Tensor:
        """One micro-batch's share of the loss. Average with its `token_mean` or `sequence_mean`."""
        raise NotImplementedError

    def should_apply(self, update: Update, metrics: dict[str, float]) -> bool:
        """False discards this update's gradient and ends the batch."""
        return True

    def after_update(self) -> None:
        """Called after each optimiser step."""

    def finish_batch(self) -> dict[str, float]:
        """Called after a batch's updates. Returns more `train/` metrics."""
        return {}

    def micro_batches(self, rows: Rows) -> list[Any]:
        """The pieces of `rows` that go through the model together, not always in order."""
        limits = self.micro_batch_size, self.micro_batch_tokens
        return micro_batches(rows, *limits, self.whole_groups, self.network.packs)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Add the time taken to `time/<phase>`."""
        start = time.perf_counter()
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise UsageError(
                f"Out of memory in the {phase} phase, with micro_batch_size={self.micro_batch_size} and "
                f"micro_batch_tokens={self.micro_batch_tokens}. Smaller micro-batches give the same result. `lora` "
                "and `activation_checkpointing` also help."
            ) from error
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        self.phase_seconds[phase] += time.perf_counter() - start

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        check_batch(batch)
        check_accumulation(self.trainer)
        self.samples, self.batch_metrics = [], {}
        self.phase_seconds.clear()
        precision = self.trainer.precision_plugin.forward_context()
        with given_up_on_a_signal(self.trainer), self.timed("step"), torch.no_grad(), precision:
            self._updates = with_weights(self.trainer, lambda: self.plan(batch))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        assert self._current is not None
        rows, update, last, borrowed = self._current
        loss = torch.zeros((), device=self.device, requires_grad=True)
        if rows:
            micro_batch = self.forward_pass(rows, update)
            loss = self.loss(micro_batch)
            for name, share in (micro_batch.metrics | {"loss": loss.detach()}).items():
                self._sums[name] += share
        elif borrowed is not None:
            loss = 0 * self.loss(self.forward_pass(borrowed, update))
        if last and self.trainer.world_size > 1 and not is_sharded(self.trainer):
            # DDP waits for a gradient of every parameter, even from a rank with no rows.
            loss = loss + sum(p.flatten()[:0].sum() for p in self.parameters() if p.requires_grad)
        return loss * self.trainer.world_size  # The ranks' gradients are averaged, where we mean to add them up.

    def optimizer_zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Lightning would clear the gradients between micro-batches."""

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        assert optimizer_closure is not None
        history: dict[str, list[float]] = defaultdict(list)
        applied = 0
        with self.timed("step"), self.timed("update"):
            for update in self._updates:
                metrics = self._accumulate(update, optimizer_closure)
                wanted = update.sequences > 0 and self.should_apply(update, metrics)
                if wanted:
                    applied += self._take_step(optimizer, metrics)
                    for name, value in metrics.items():
                        history[name].append(value)
                self.zero_grad()
                if not wanted:
                    break
        self._updates, self._current = (), None
        metrics = {name: fmean(values) for name, values in history.items()} | self.batch_metrics | self.finish_batch()
        metrics |= {"updates": applied, "skipped_updates": self.skipped_updates}
        metrics["lr"] = optimizer.param_groups[0]["lr"]
        self.report(
            {f"train/{name}": value for name, value in metrics.items()}
            | {f"time/{phase}": seconds for phase, seconds in self.phase_seconds.items()}
        )
        self.finished_steps = self.global_step + 1

    def report(self, metrics: dict[str, float]) -> None:
        """Log values that are already global."""
        self.latest_metrics = metrics
        hook = current_hook(self)
        for name in self._reported.get(hook, set()) - metrics.keys():
            forget_metric(self, name)
        self._reported[hook] = set(metrics)
        headline = ("reward", "kl") if any(name.endswith("/reward") for name in metrics) else ("loss",)
        step = self.global_step + self.trainer.training  # Loggers count finished steps, as max_steps does.
        for name, value in (metrics | {"step": step} if self.trainer.state.fn == "fit" else metrics).items():
            shown = name.partition("/")[2] in headline
            self.log(name, float(value), prog_bar=shown, batch_size=1, rank_zero_only=True)

    def _accumulate(self, update: Update, closure: Callable[[], Any]) -> dict[str, float]:
        """Leave the update's whole gradient on the parameters, and return its global metrics."""
        self._sums.clear()
        pieces: list[Any] = self.micro_batches(update.rows) if update.rows else []
        passes, borrowed = self._even_out(pieces) if is_sharded(self.trainer) else (max(len(pieces), 1), None)
        unsynchronised = getattr(self.trainer.strategy, "block_backward_sync", nullcontext)
        for number, piece in zip_longest(range(passes), pieces):
            last = number + 1 == passes
            self._current = _Pass(piece, update, last, borrowed)
            with nullcontext() if last else unsynchronised(), in_pass(self.trainer):
                closure()
        return total(gather(self.trainer, lambda: {k: float(v) for k, v in self._sums.items()}))

    def _even_out(self, pieces: list[Any]) -> tuple[int, Rows | None]:
        """Sharded ranks must all make as many passes. Returns that number, and a few rows to fill up with."""
        offer = pieces[-1].select(slice(pieces[-1].group_size)).trimmed().to("cpu") if pieces else None
        counts, offers = zip(*gather(self.trainer, lambda: (len(pieces), offer)), strict=True)
        return max(*counts, 1), next((offer.to(self.device) for offer in offers if offer), None)

    def _take_step(self, optimizer: Any, metrics: dict[str, float]) -> bool:
        """Step, unless the gradient is not finite. It is already synchronised, so all ranks agree."""
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        scale = scaler.get_scale() if scaler else 1.0
        norm = whole(torch.nn.utils.get_total_norm([p.grad for p in self.parameters() if p.grad is not None]))
        finite = bool(norm.isfinite())
        if finite or scaler:  # A scaler skips the step itself, and lowers its scale.
            optimizer.step(closure=lambda: norm)
        if finite or scale <= 1:  # Until then, a scaler is only finding its scale.
            self.recent_skips.append(not finite)
        if finite:
            metrics["grad_norm"] = float(norm) / scale
            self.after_update()
            return True
        self.skipped_updates += 1
        return False
