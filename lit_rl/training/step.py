"""The shared step. One Lightning step is one batch, with all of its updates and their micro-batches.

Lightning calls `on_train_batch_start`, which makes the step's plan, and then `optimizer_step`, which carries it out.
That runs Lightning's closure once for each micro-batch, and the closure calls `training_step` and then `backward`.
So all stays within automatic optimisation, which keeps the Trainer's clipping, precision, schedulers and DDP.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from statistics import fmean
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from torch import Tensor

from lit_rl.models.network import Network
from lit_rl.runs.ranks import gather, in_pass, is_sharded, total, with_weights
from lit_rl.runs.shards import whole
from lit_rl.runs.signals import given_up_on_a_signal
from lit_rl.training.batching import micro_batches
from lit_rl.training.checks import check_accumulation, check_batch
from lit_rl.training.clock import Clock
from lit_rl.training.lightning_habits import Reporter
from lit_rl.training.room import Room
from lit_rl.training.updates import CHOSEN, Update
from lit_rl.types import Batch, Rows, Sample, UpdatePart


@dataclass
class Plan:
    """What a step is to do.

    Args:
        updates: Every rank must have the same number.
        metrics: What is known of the batch before any update. It is logged with the step.
        accepts: Sees an update's metrics before it is applied. False discards its gradient and ends the step.
        after_update: Called after each update that was applied.
    """

    updates: Iterable[Update] = ()
    metrics: dict[str, float] = field(default_factory=dict)
    accepts: Callable[[dict[str, float]], bool] | None = None
    after_update: Callable[[], None] | None = None


class Step(LightningModule):
    """Runs updates. Subclasses say what they are (`plan`) and what they cost (`forward_pass`, `loss`)."""

    whole_groups = True  # whether a micro-batch must hold all of a group, as a loss on pairs needs
    updates_once = True  # whether a step has a single update

    def __init__(self, micro_batch_size: int | None, micro_batch_tokens: int | None) -> None:
        super().__init__()
        self.micro_batch_size, self.micro_batch_tokens = micro_batch_size, micro_batch_tokens
        # For callbacks: the latest step's or evaluation's responses from all ranks, and its metrics.
        self.samples: list[Sample] = []
        self.latest_metrics: dict[str, float] = {}
        self.finished_steps = 0
        self.clock, self.reporter, self.updater = Clock(), Reporter(), Updater(self)
        self.room, self._plan = Room(self), Plan()

    @property
    def network(self) -> Network:
        raise NotImplementedError

    def plan(self, batch: Batch) -> Plan:
        """By default a batch is one update."""
        rows = batch.rows
        counts = gather(self.trainer, lambda: (rows.actions, len(rows)) if rows else (0, 0))
        tokens, sequences = map(sum, zip(*counts, strict=True))
        return Plan([Update(rows, tokens, sequences)])

    def forward_pass(self, rows: Any, update: Update) -> UpdatePart:
        """Run the model on one micro-batch, with gradient, and return what `loss` receives."""
        raise NotImplementedError

    def loss(self, batch: Any) -> Tensor:
        """One micro-batch's share of the loss. Average with its `token_mean` or `sequence_mean`."""
        raise NotImplementedError

    def micro_batches(self, rows: Rows) -> list[Any]:
        """The pieces of `rows` that go through the model together, not always in order."""
        tokens = min(filter(None, (self.micro_batch_tokens, self.room.limits.tokens)), default=None)
        whole_groups = self.whole_groups or CHOSEN in rows.extras
        network = self.network
        return micro_batches(rows, self.micro_batch_size, tokens, whole_groups, network.packs, network.holds_trunks)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        check_batch(batch)
        check_accumulation(self.trainer)
        self.samples, self.clock = [], Clock(self.device)
        precision = self.trainer.precision_plugin.forward_context()
        with given_up_on_a_signal(self.trainer), self.clock("step"), torch.no_grad(), precision:
            self._plan = with_weights(self.trainer, lambda: self.plan(batch))

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        plan, self._plan = self._plan, Plan()
        with self.clock("step"), self.clock("update"):
            metrics = self.updater.carry_out(plan, optimizer, optimizer_closure)
        self.latest_metrics = {f"train/{name}": value for name, value in metrics.items()}
        self.latest_metrics |= {f"time/{phase}": seconds for phase, seconds in self.clock.seconds.items()}
        self.reporter.log(self, self.latest_metrics)
        self.finished_steps = self.global_step + 1

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self.updater.next_loss()

    def optimizer_zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Lightning would clear the gradients between micro-batches."""


class _Pass(NamedTuple):
    """The forward and backward pass that is to be made next."""

    rows: Rows | None  # a micro-batch, unless this rank has none left
    update: Update
    last: bool  # of its update, so that the ranks exchange their gradients
    borrowed: Rows | None  # A sharded rank that has no rows must still make a pass. It takes these, with a weight of 0.


class Updater:
    """Adds up the gradients of each update's micro-batches, and steps the optimiser."""

    def __init__(self, module: Step) -> None:
        self.module, self.skipped = module, 0
        self.recent_skips: deque[bool] = deque(maxlen=20)  # for each of the latest updates, whether it was skipped
        self._next: _Pass | None = None
        self._exhausted: str | None = None  # why the latest forward pass ran out of memory, if it did
        self._sums: dict[str, Any] = defaultdict(float)  # each metric, over the current update's micro-batches

    def carry_out(self, plan: Plan, optimizer: Any, closure: Callable[[], Any]) -> dict[str, float]:
        """Returns the step's metrics. Those of its updates are averaged."""
        history: dict[str, list[float]] = defaultdict(list)
        applied = 0
        for update in plan.updates:
            metrics = self._accumulate(update, closure)
            wanted = update.sequences > 0 and (plan.accepts is None or plan.accepts(metrics))
            if wanted and self._apply(optimizer, metrics):
                applied += 1
                if plan.after_update:
                    plan.after_update()
            self.module.zero_grad()
            if not wanted:
                break
            for name, value in metrics.items():
                history[name].append(value)
        self._next = None
        counts = {"updates": applied, "skipped_updates": self.skipped, "lr": optimizer.param_groups[0]["lr"]}
        return {name: fmean(values) for name, values in history.items()} | plan.metrics | counts

    def _accumulate(self, update: Update, closure: Callable[[], Any]) -> dict[str, float]:
        """Leave the update's whole gradient on the parameters, and return its metrics over all ranks."""
        trainer, room = self.module.trainer, self.module.room
        self._sums.clear()
        room.attempt(update.rows, lambda: self._passes(update, closure))
        parts = gather(trainer, lambda: ({k: float(v) for k, v in self._sums.items()}, room.limits.tokens))
        room.agree([tokens for _, tokens in parts])
        return total([sums for sums, _ in parts])

    def _passes(self, update: Update, closure: Callable[[], Any]) -> None:
        """Under DDP the last pass has no rows, and only exchanges gradients. Until then a rank can start again."""
        trainer = self.module.trainer
        pieces = self.module.micro_batches(update.rows) if update.rows else []
        own = max(len(pieces) + (trainer.world_size > 1), 1)
        passes, borrowed = self._even_out(pieces) if is_sharded(trainer) else (own, None)
        unsynchronised = getattr(trainer.strategy, "block_backward_sync", nullcontext)
        for number, piece in zip_longest(range(passes), pieces):
            last = number + 1 == passes
            self._next = _Pass(piece, update, last, borrowed)
            try:
                with nullcontext() if last else unsynchronised(), in_pass(trainer):
                    closure()  # It comes back to `next_loss`.
                if (cause := self._exhausted) is not None:
                    raise torch.OutOfMemoryError(cause)
            except torch.OutOfMemoryError as error:
                if last and trainer.world_size > 1 and not is_sharded(trainer):
                    raise MemoryError("Out of memory while the ranks exchanged their gradients.") from error
                self.module.zero_grad()
                self._sums.clear()
                raise
        for trunk in {piece.visit.trunk for piece in pieces if piece.visit}:
            trunk.check_settled()

    def next_loss(self) -> Tensor:
        """DDP must see each forward pass end, or a rank's next one would exchange buffers with nobody."""
        self._exhausted = None
        try:
            return self._loss()
        except torch.OutOfMemoryError as error:
            if self.module.trainer.world_size == 1 or is_sharded(self.module.trainer):
                raise
            self._exhausted = str(error)
        return torch.zeros((), device=self.module.device, requires_grad=True)

    def _loss(self) -> Tensor:
        assert self._next is not None
        module, (rows, update, last, borrowed) = self.module, self._next
        loss = torch.zeros((), device=module.device, requires_grad=True)
        if rows:
            micro_batch = module.forward_pass(rows, update)
            loss = module.loss(micro_batch)
            for name, share in (micro_batch.metrics | {"loss": loss.detach()}).items():
                self._sums[name] += share
        elif borrowed is not None:
            loss = 0 * module.loss(module.forward_pass(borrowed, update))
        if last and module.trainer.world_size > 1 and not is_sharded(module.trainer):
            # DDP waits for a gradient of every parameter, even from a rank with no rows.
            loss = loss + sum(p.flatten()[:0].sum() for p in module.parameters() if p.requires_grad)
        return loss * module.trainer.world_size  # The ranks' gradients are averaged, where we mean to add them up.

    def _even_out(self, pieces: list[Rows]) -> tuple[int, Rows | None]:
        """Sharded ranks must all make as many passes. Returns that number, and a few rows to fill up with."""
        offer = pieces[-1].select(slice(pieces[-1].group_size)).trimmed().to("cpu") if pieces else None
        offer = offer and replace(offer, visit=None)
        counts, offers = zip(*gather(self.module.trainer, lambda: (len(pieces), offer)), strict=True)
        return max(*counts, 1), next((offer.to(self.module.device) for offer in offers if offer), None)

    def _apply(self, optimizer: Any, metrics: dict[str, float]) -> bool:
        """Step, unless the gradient is not finite. It is already synchronised, so all ranks agree."""
        scaler = getattr(self.module.trainer.precision_plugin, "scaler", None)  # There is one under fp16.
        scale = scaler.get_scale() if scaler else 1.0
        norm = whole(torch.nn.utils.get_total_norm([p.grad for p in self.module.parameters() if p.grad is not None]))
        finite = bool(norm.isfinite())
        if finite or scaler:  # A scaler skips the step itself, and lowers its scale.
            optimizer.step(closure=lambda: norm)  # Lightning clips the gradient here.
        if finite or scale <= 1:  # Until then, a scaler is only finding its scale.
            self.recent_skips.append(not finite)
        if finite:
            metrics["grad_norm"] = float(norm) / scale
        self.skipped += not finite
        return finite
