"""What every algorithm does around its step: set-up, the optimiser, evaluation, saving and export."""

import inspect
import math
import os
from typing import Any, ClassVar, Self

import torch
from lightning import Callback
from lightning.pytorch.cli import OptimizerCallable

from lit_rl.errors import require, require_at_least
from lit_rl.internals import has_trainer, set_hyperparameters
from lit_rl.misnamed import refuse_unknown
from lit_rl.models.adapters import is_adapted
from lit_rl.models.network import Network
from lit_rl.models.policy import Policy
from lit_rl.runs import checkpoint as checkpoints
from lit_rl.runs import resume
from lit_rl.runs.alarm import Alarm
from lit_rl.runs.export import export
from lit_rl.runs.manifest import constructor_arguments
from lit_rl.runs.owner import RunFolder, Traces
from lit_rl.runs.ranks import gather, on_first_rank
from lit_rl.runs.rescue import Rescue
from lit_rl.training.checks import check_trainer
from lit_rl.training.evaluation import Evaluation, Evaluator, losses_of, on_all_ranks
from lit_rl.training.futility import Futility
from lit_rl.training.lightning_habits import Habits, running_fit
from lit_rl.training.logged_settings import SettingsLogger
from lit_rl.training.needs import Findings, Needs, findings_of
from lit_rl.training.optimizers import Optimisers, Scheduler
from lit_rl.training.step import Step
from lit_rl.types import Batch, Sample, View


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
            that is longer is not cut. If neither limit is given, it is chosen from the device's free memory.
    """

    view: ClassVar[View]  # what the data module must make of its rows
    default_lr: ClassVar[float] = 1e-5
    network_argument: ClassVar[str] = "policy"
    loss_unit: ClassVar[str] = "tokens"  # what the loss is a mean over: "tokens" or "sequences"
    head_lr: float | None = None

    tokenizer: Any
    tokenizer_source: str | None
    reference: Policy | None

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
        frame = inspect.currentframe()
        assert frame is not None
        self.arguments, settings = constructor_arguments(frame, Algorithm)
        set_hyperparameters(self, settings)
        self.lr, self.optimisers = lr, Optimisers(optimizer, scheduler, warmup_steps)
        self.reference, self.evaluator, self.seed = None, Evaluator(), torch.initial_seed()
        # Added to the seeds of the data's order and of rollouts, so that another `fit` does not repeat the last.
        self.earlier_fits, self._fitted = 0, False
        self.loaded_from: str | None = None  # a checkpoint or an export, for the results of `validate` to name
        self.traces = Traces()
        self.validated: dict[str, Any] = {}  # the `step` and `metrics` of the latest validation, for the model card

    @property
    def network(self) -> Network:
        return getattr(self, self.network_argument)

    # Before the work

    def needs(self) -> Needs:
        """What the data module must make of its rows."""
        raise NotImplementedError

    def adopt(self, findings: Findings, stage: str) -> None:
        """Take what this stage needs from the data module's findings. Only a `fit` changes what is saved."""

    def configure_callbacks(self) -> Any:
        RunFolder.of(self.trainer)  # before the data module runs, which may change the working directory
        Alarm.install(self.trainer)
        return []

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        self.adopt(findings_of(trainer), stage)
        check_trainer(trainer, self.network, stage)
        if stage == "fit" and (largest := findings_of(trainer).largest_image):
            from lit_rl.models.vision_probe import check_reads_pictures

            check_reads_pictures(self.network, self.reference, *largest[1:])
        RunFolder.of(trainer).admit(self, stage)
        # These are added directly, since Lightning would replace them at each call, and say so.
        ours: list[Callback] = [Habits(trainer, stage), SettingsLogger(), Futility(self, self.needs())]
        ours += [Rescue(self, self.updates_once), resume.RandomStates()]
        ours += [self.room.renewed(self)]
        if self.network.sight:
            from lit_rl.training.forgetting import Forgetting

            ours.append(Forgetting(self, self.network))
        trainer.callbacks = [c for c in trainer.callbacks if type(c) not in map(type, ours)] + ours
        Alarm.install(trainer)
        if stage == "fit":
            self.finished_steps, self.loaded_from, self.optimisers.resumed = trainer.global_step, None, None
            self.earlier_fits += self._fitted and trainer.global_step == 0
            self._fitted, self.validated = True, {}
        self.evaluator = Evaluator()  # An earlier evaluation may have been cut short.
        self.seed = on_first_rank(trainer, torch.initial_seed)
        self.train()

    def configure_optimizers(self) -> Any:
        lr = self.lr
        if lr is None and self.optimisers.make is None:
            lr = self.default_lr * (10 if is_adapted(self.network.model) else 1)
        return self.optimisers.configure(self, lr, self.head_lr)

    # Evaluation

    def evaluate(self, batch: Batch) -> Evaluation:
        """This rank's part of one validation or test batch."""
        return losses_of(self, batch.rows, self.loss_unit)

    def summarise(self, means: dict[str, float], samples: list[Sample]) -> dict[str, float]:
        """The metrics of one whole validation or test set."""
        return means

    def predict(self, batch: Batch) -> list[Sample]:
        """This rank's samples for one batch, each with the `origin` of its row."""
        raise NotImplementedError

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluator.add(self, on_all_ranks(self, self.evaluate, batch), dataloader_idx)

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> list[Sample]:
        """The samples of all ranks, in the order of the rows."""
        return [sample for part in on_all_ranks(self, self.predict, batch) for sample in part]

    def on_validation_epoch_end(self) -> None:
        self.evaluator.finish(self, "val", self.summarise)
        if not self.trainer.sanity_checking:
            finite = {name: x for name, x in self.latest_metrics.items() if math.isfinite(x)}  # JSON has no others.
            self.validated = {"step": self.finished_steps, "metrics": finite}

    def on_test_epoch_end(self) -> None:
        self.evaluator.finish(self, "test", self.summarise)

    # Saving and loading

    def saved_state(self) -> dict[str, Any]:
        """Plain values, other than weights, that checkpoints and exports keep. Extend it in a subclass."""
        fits = self.earlier_fits + self._fitted
        state = {"seed": self.seed, "skipped_updates": self.updater.skipped, "fits": fits, "step": self.finished_steps}
        return state | ({"validated": self.validated} if self.validated.get("step") == self.finished_steps else {})

    def restore_state(self, state: dict[str, Any]) -> None:
        """The inverse of `saved_state`."""
        self.seed, self.updater.skipped, fits = state["seed"], state["skipped_updates"], state.get("fits", 1)
        self.earlier_fits, self._fitted, self.finished_steps = max(fits - 1, 0), fits > 0, state.get("step", 0)
        self.validated = state.get("validated", {})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.add_to_checkpoint(self, checkpoint)
        states = gather(self.trainer, lambda: resume.random_state(self.device))
        checkpoint[checkpoints.KEY]["resume"] = {"random": states} | self.optimisers.given

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.restore_from_checkpoint(self, checkpoint)
        self.finished_steps = checkpoint.get("global_step", self.finished_steps)
        if trainer := running_fit(self):
            self.optimisers.resumed = checkpoint
            # A named schedule reaches 0 after the planned steps, and an epoch that starts again adds to those.
            may_lengthen = trainer.max_steps > 0 or not isinstance(self.optimisers.scheduler, str)
            if batches := findings_of(trainer).batches:  # Any other source of batches resumes as Lightning has it.
                resume.place_loops(checkpoint, *batches.resume_from(checkpoint, may_lengthen))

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
