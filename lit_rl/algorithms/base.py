"""What every algorithm does around its step: set-up, the optimiser, evaluation, saving and export."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch.cli import OptimizerCallable
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor

from lit_rl.errors import require, require_at_least
from lit_rl.internals import has_trainer, set_hyperparameters
from lit_rl.misnamed import refuse_unknown
from lit_rl.models.allocator import keep_freed_memory
from lit_rl.models.network import Network
from lit_rl.runs import checkpoint as checkpoints
from lit_rl.runs import resume
from lit_rl.runs.export import export
from lit_rl.runs.manifest import constructor_arguments
from lit_rl.runs.owner import RunFolder
from lit_rl.runs.ranks import gather, on_first_rank, total, with_weights
from lit_rl.runs.rescue import Rescue
from lit_rl.runs.signals import given_up_on_a_signal
from lit_rl.terminal import show_table
from lit_rl.training.checks import check_batch, check_trainer
from lit_rl.training.futility import Futility
from lit_rl.training.lightning_habits import adapt_logging, hide_harmless_warnings
from lit_rl.training.needs import Findings, Needs
from lit_rl.training.optimizers import Scheduler, check_scheduler, make_optimizer, make_scheduler
from lit_rl.training.settings import SettingsLogger
from lit_rl.training.step import Step, Update
from lit_rl.types import Batch, Sample, View


@dataclass
class Evaluation:
    """Part of an evaluation. `sums` become means when they are divided by the total `count`."""

    sums: dict[str, float] = field(default_factory=dict)
    count: int = 0
    samples: list[Sample] = field(default_factory=list)


class Algorithm(Step):
    """The base of all algorithms.

    Args:
        lr: The learning rate. By default the algorithm's own, ten times higher with LoRA.
        optimizer: Makes the optimiser from the parameters. By default AdamW without weight decay.
        scheduler: "cosine" or "linear", which reach 0 as training ends, or something that makes a scheduler from
            the optimiser. It advances once per batch. By default the rate is constant.
        warmup_steps: Batches over which the rate first rises from 0. Below 1, a share of the run.
        micro_batch_size: The most sequences in one forward pass. It bounds memory, and does not change
            the result.
        micro_batch_tokens: The same limit in tokens, so that rows of very different lengths fill the device. A row
            that is longer goes alone. On a CPU it is 1,024 if neither limit is given and the model packs its rows.
    """

    view: ClassVar[View]  # what the data module must make of its rows
    default_lr: ClassVar[float] = 1e-5
    network_argument: ClassVar[str] = "policy"
    loss_unit: ClassVar[str] = "tokens"  # what the loss is a mean over: "tokens" or "sequences"

    tokenizer: Any
    tokenizer_source: str | None
    reference: Any

    def __init__(
        self,
        *,
        lr: float | None = None,
        optimizer: OptimizerCallable | None = None,
        scheduler: Scheduler = None,
        warmup_steps: int | float = 0,
        micro_batch_size: int | None = None,
        micro_batch_tokens: int | None = None,
        **unknown: Any,
    ) -> None:
        refuse_unknown(type(self), unknown)
        super().__init__(micro_batch_size, micro_batch_tokens)
        require_at_least(0, lr=lr)
        require_at_least(1, micro_batch_size=micro_batch_size, micro_batch_tokens=micro_batch_tokens)
        check_scheduler(scheduler, warmup_steps)
        frame = inspect.currentframe()
        assert frame is not None
        self.arguments, settings = constructor_arguments(frame, Algorithm)
        set_hyperparameters(self, settings)
        self.lr = lr
        self.head_lr: float | None = None
        self._optimizer, self._scheduler, self.warmup_steps = optimizer, scheduler, warmup_steps
        self.reference = None
        self.seed = torch.initial_seed()
        self._fits = 0
        self._prints_results = False
        self.loaded_from: str | None = None  # a checkpoint or an export, for the results of `validate` to name
        self.left_behind: list[Any] = []  # by which a run folder knows the module of its last fit
        self.given_rates: list[float] = []
        self._optimizer_settings: dict[str, Any] = {}
        self._given: Any = None  # the arguments and settings, while those of `_trained_with` stand in for them
        self._trained_with: Any = None
        self._resumed: dict[str, Any] = {}
        self._evaluations: dict[str, list[Evaluation]] = {}

    @property
    def network(self) -> Network:
        return getattr(self, self.network_argument)

    @property
    def earlier_fits(self) -> int:
        """Added to the seeds of the data's order and of rollouts, so that another `fit` does not repeat the last."""
        return max(self._fits - 1, 0)

    def needs(self) -> Needs:
        """What the data module must make of its rows."""
        raise NotImplementedError

    def adopt(self, findings: Findings, stage: str) -> None:
        """Take what this stage needs from the data module's findings. Only a `fit` changes what is saved."""

    @property
    def _fitting(self) -> bool:
        return has_trainer(self) and self.trainer.state.fn == "fit" and not self.trainer.state.stopped

    def configure_callbacks(self) -> Any:
        """Ours are added directly, since Lightning would replace them at each call, and say so."""
        trainer: Any = self.trainer
        RunFolder.of(trainer)
        kinds = SettingsLogger, Futility, Rescue
        trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, kinds)] + [k() for k in kinds]
        return []

    def keep_trained_settings(self) -> None:
        """A resumed fit has trained nothing, so until the next fit, exports state the checkpoint's settings."""
        self._given = self.arguments, dict(self.hparams)
        self._state_settings(*self._trained_with)

    def _state_settings(self, arguments: dict[str, Any], settings: dict[str, Any]) -> None:
        self.arguments = arguments
        set_hyperparameters(self, settings)

    def setup(self, stage: str) -> None:
        Algorithm.configure_callbacks(self)  # A subclass may have its own.
        if stage == "fit":
            self.finished_steps, self.loaded_from = self.trainer.global_step, None
            if self._given:
                self._state_settings(*self._given)
            self._given = None
        self.adopt(getattr(getattr(self.trainer, "datamodule", None), "findings", Findings()), stage)
        check_trainer(self.trainer, self.network, stage)
        self._fits += stage == "fit" and self.trainer.global_step == 0
        self.seed = on_first_rank(self.trainer, torch.initial_seed)
        self.train()
        if type(self.trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            self.trainer.strategy.checkpoint_io = checkpoints.CheckedIO()
        hide_harmless_warnings()
        if self.trainer.strategy.root_device.type == "cpu":
            keep_freed_memory(True)
        # Lightning's table of results would read a reward's name as markup, so `teardown` prints it instead.
        loop = {"validate": self.trainer.validate_loop, "test": self.trainer.test_loop}.get(stage)
        self._prints_results = loop is not None and loop.verbose
        if loop is not None:
            loop.verbose = False

    def teardown(self, stage: str) -> None:
        if self._prints_results and self.trainer.is_global_zero:
            results = sorted(self.trainer.callback_metrics.items())
            show_table("", ["Metric", "Value"], [(name, f"{float(value):.6g}") for name, value in results])
        if self.trainer.strategy.root_device.type == "cpu":
            keep_freed_memory(False)

    def configure_optimizers(self) -> Any:
        body = [p for p in self.network.parameters() if p.requires_grad]
        ours = {id(p) for p in body}
        heads = [p for p in self.parameters() if p.requires_grad and id(p) not in ours]
        require(body or heads, "Every weight is frozen, so there is nothing to train.")
        lr = self.lr
        if lr is None and self._optimizer is None:
            lr = self.default_lr * (10 if hasattr(self.network.model, "peft_config") else 1)
        groups: list[Any] = [
            {"params": parameters} | ({} if rate is None else {"lr": rate})
            for parameters, rate in ((body, lr), (heads, lr if self.head_lr is None else self.head_lr))
            if parameters
        ]
        optimizer = make_optimizer(self._optimizer, groups, lr)
        self.given_rates = [float(group["lr"]) for group in optimizer.param_groups]
        self._optimizer_settings = resume.optimizer_settings(optimizer)
        if self._resumed:
            resume.carry_settings(self._resumed, optimizer, self._resumed[checkpoints.KEY]["resume"].get("optimizer"))
        scheduler = make_scheduler(self.trainer, self._scheduler, self.warmup_steps, optimizer)
        if self._resumed:
            rates = self._resumed[checkpoints.KEY]["resume"]["rates"]
            resume.carry_schedule(self._resumed, optimizer, scheduler, rates, self.given_rates)
        if scheduler is None:
            return optimizer
        schedule = {"scheduler": scheduler, "interval": "step", "monitor": getattr(scheduler, "monitor", None)}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def evaluate(self, batch: Batch) -> Evaluation:
        """This rank's part of one validation or test batch."""
        result = Evaluation()
        for rows in self.micro_batches(batch.rows) if batch.rows else ():
            micro_batch = self.forward_pass(rows, Update(rows, tokens=1, sequences=1))
            micro_batch.log("loss", self.loss(micro_batch))
            result.sums = total([result.sums, {k: float(v) for k, v in micro_batch.metrics.items()}])
            result.count += rows.actions if self.loss_unit == "tokens" else len(rows)
            result.samples += self.describe(micro_batch)
        return result

    def describe(self, batch: Any) -> list[Sample]:
        """What to keep of an evaluated micro-batch's rows, for `summarise` and for callbacks."""
        return []

    def summarise(self, means: dict[str, float], samples: list[Sample]) -> dict[str, float]:
        """The metrics of one whole validation or test set."""
        return means

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        check_batch(batch)
        parts = self._on_all_ranks(lambda: self.evaluate(batch))
        if not self._evaluations:
            self.samples = []
        name = self._set_name(dataloader_idx)
        self._evaluations.setdefault(name, []).extend(parts)
        # Kept as they come, because callbacks get `on_validation_epoch_end` before the module does.
        self.samples += [sample | {"source": name} if name else sample for part in parts for sample in part.samples]

    def _set_name(self, number: int) -> str:
        loaders: Any = self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders
        return getattr(loaders[number] if isinstance(loaders, list) else loaders, "name", "")

    def _on_all_ranks(self, evaluate: Callable[[], Any]) -> list[Any]:
        with given_up_on_a_signal(self.trainer, validation=True), self.timed("evaluation"):
            return with_weights(self.trainer, lambda: gather(self.trainer, evaluate))

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def predict(self, batch: Batch) -> list[Sample]:
        """This rank's samples for one batch, each with the `origin` of its row."""
        raise NotImplementedError

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> list[Sample]:
        """The samples of all ranks, in the order of the rows."""
        check_batch(batch)
        return [sample for part in self._on_all_ranks(lambda: self.predict(batch)) for sample in part]

    def on_validation_epoch_end(self) -> None:
        self._report_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._report_evaluation("test")

    def _report_evaluation(self, stage: str) -> None:
        evaluations, self._evaluations = self._evaluations, {}
        named = {f"{stage}/{name}": {name: parts} for name, parts in evaluations.items() if name}
        metrics: dict[str, float] = {}
        for prefix, sets in ({stage: evaluations} | named).items() if evaluations else ():
            parts = [part for own in sets.values() for part in own]
            count = sum(part.count for part in parts)
            means = {name: value / count for name, value in total([part.sums for part in parts]).items()}
            # Rows of different sets may have the same origin, by which pass@k groups the samples.
            samples = [
                sample | {"origin": f"{name}: {sample.get('origin')}"} if len(sets) > 1 else sample
                for name, own in sets.items()
                for part in own
                for sample in part.samples
            ]
            metrics |= {f"{prefix}/{key}": value for key, value in self.summarise(means, samples).items()}
        self.report(metrics)

    def saved_state(self) -> dict[str, Any]:
        """Plain values, other than weights, that checkpoints and exports keep. Extend it in a subclass."""
        return {
            "seed": self.seed,
            "skipped_updates": self.skipped_updates,
            "fits": self._fits,
            "step": self.finished_steps,
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        """The inverse of `saved_state`."""
        self.seed, self.skipped_updates = state["seed"], state["skipped_updates"]
        self._fits, self.finished_steps = state.get("fits", 1), state.get("step", 0)

    def head_state(self) -> dict[str, Tensor]:
        """Every tensor that is not part of the transformers model or its reference."""
        others = (f"{self.network_argument}.", "reference.")
        return {key: value for key, value in self.state_dict().items() if not key.startswith(others)}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.add_to_checkpoint(self, checkpoint)
        states = gather(self.trainer, lambda: resume.random_state(self.device))
        checkpoint[checkpoints.KEY]["resume"] = {
            "random": states,
            "rates": self.given_rates,
            "optimizer": self._optimizer_settings,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.restore_from_checkpoint(self, checkpoint)
        self.finished_steps = checkpoint.get("global_step", self.finished_steps)
        if has_trainer(self) and self.trainer.state.fn == "fit":
            self._resumed, entry = checkpoint, checkpoint[checkpoints.KEY]
            # Where the models are is a fact of today, as they may have moved.
            places = self.network_argument, "tokenizer", "reference", "teacher"
            self._trained_with = [
                then | {name: now[name] for name in places if name in now}
                for then, now in ((entry["arguments"], self.arguments), (entry["settings"], self.hparams))
            ]
            data: Any = self.trainer.datamodule  # type: ignore[attr-defined]
            if hasattr(data, "resume_from"):  # Any other source of batches resumes as Lightning has it.
                resume.place_loops(checkpoint, *data.resume_from(checkpoint))

    def on_train_start(self) -> None:
        adapt_logging(self.trainer)
        resumed, self._resumed = self._resumed, {}
        states = resumed[checkpoints.KEY]["resume"]["random"] if resumed else []
        if len(states) == self.trainer.world_size:
            resume.set_random_state(states[self.global_rank], self.device)

    def export(self, folder: str | os.PathLike, merge: bool = False, dtype: str | torch.dtype | None = None) -> None:
        """Write a folder that plain transformers or peft loads, with the tokenizer, heads and a model card.

        Args:
            folder: Where to. An earlier export there is replaced, and other files are left alone.
            merge: Fold a LoRA adapter into the weights, instead of saving the adapter alone.
            dtype: The type of the saved weights; by default fp32.
        """
        require(not self.network.sharded, "A sharded model cannot be exported. Export after fit, or from a checkpoint.")
        if not has_trainer(self) or self.trainer.is_global_zero:
            export(self, folder, merge, dtype)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | os.PathLike, map_location: Any = None, strict: bool | None = None, **overrides: Any
    ) -> Self:
        """Rebuild this class from a checkpoint. Keywords replace stored arguments, or supply a `reward`.

        With `strict=False`, weights that the checkpoint lacks or that do not fit keep their first values.
        """
        overrides.pop("weights_only", None)  # Lightning's option. Our checkpoints are always read that way.
        module = checkpoints.rebuild(cls, checkpoints.read_checkpoint(checkpoint_path), overrides, strict is not False)
        return module if map_location is None else module.to(map_location)
