import os
from collections import defaultdict
from typing import Any, cast

from lightning import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_warn

from lit_rl.algorithms.base import Algorithm
from lit_rl.callbacks.recorder import is_partial
from lit_rl.callbacks.samples import first_of_each
from lit_rl.errors import require_at_least
from lit_rl.internals import wandb_options
from lit_rl.runs.ranks import on_first_rank
from lit_rl.terminal import as_text, observed_in, response_of
from lit_rl.text.media import pictures_in
from lit_rl.training.logged_settings import settings_of
from lit_rl.types import Sample

MAX_CHARACTERS, MAX_IMAGES = 2000, 8  # in one cell


class WandbTables(Callback):
    """Logs responses from all ranks to Weights & Biases, in a table per split and per ILQL strength.

    It uses the Trainer's `WandbLogger`, or else starts a run of its own and logs the metrics there too.
    A resumed run keeps its W&B id. Without a login it logs offline, instead of waiting at a prompt. Only a
    `WandbLogger` that you make in Python starts too early for that: give it its `id` and `offline` yourself.

    Args:
        every_n_steps: How often to log training samples. Every validation is logged.
        max_samples: The most rows that a step or a validation adds to a table.
        max_rows: The most rows in a table. Later ones are left out.
        project: The project of a run that it starts itself.
    """

    def __init__(
        self, every_n_steps: int = 10, max_samples: int = 32, max_rows: int = 10_000, project: str = "lit_rl"
    ) -> None:
        require_at_least(1, every_n_steps=every_n_steps, max_samples=max_samples, max_rows=max_rows)
        self.every_n_steps, self.max_samples, self.max_rows = every_n_steps, max_samples, max_rows
        self.project = project
        self.run_id: str | None = None
        self._own_logger: WandbLogger | None = None
        self._tables: dict[str, Any] = {}
        self._rows: dict[str, int] = defaultdict(int)

    def state_dict(self) -> dict[str, Any]:
        return {"id": self.run_id, "rows": dict(self._rows)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.run_id, self._rows = state_dict["id"], defaultdict(int, state_dict["rows"])

    def on_train_batch_end(self, trainer: Trainer, pl_module: Algorithm, *args: Any, **kwargs: Any) -> None:
        due = trainer.global_step == 1 or trainer.global_step % self.every_n_steps == 0
        on_first_rank(trainer, lambda: self._log(trainer, "train", pl_module.samples if due else []))

    def on_validation_end(self, trainer: Trainer, pl_module: Algorithm) -> None:
        if not is_partial(trainer):
            on_first_rank(trainer, lambda: self._log(trainer, "val", pl_module.samples))

    def on_test_end(self, trainer: Trainer, pl_module: Algorithm) -> None:
        on_first_rank(trainer, lambda: self._log(trainer, "test", pl_module.samples))

    def teardown(self, trainer: Trainer, pl_module: Algorithm, stage: str) -> None:
        if self._own_logger is not None:
            self._own_logger.experiment.finish()
            self._own_logger, self._tables = None, {}

    def prepare(self, logger: WandbLogger) -> None:
        """Give a logger that has not started yet this run's id, and keep it away from the login prompt."""
        import wandb

        options, offline = wandb_options(logger)
        options["id"] = options["id"] or self.run_id
        mode = "offline" if offline else options.get("mode") or wandb.setup().settings.mode
        if mode == "online" and wandb.run is None and not wandb.login(prompt=False, verify=False):
            rank_zero_warn("W&B has no login, so it logs offline. Use `wandb login`, and later `wandb sync`.")
            options["mode"] = "offline"

    def _log(self, trainer: Trainer, split: str, samples: list[Sample]) -> None:
        logger = next((logger for logger in trainer.loggers if isinstance(logger, WandbLogger)), self._own_logger)
        if logger is None:
            os.makedirs(trainer.default_root_dir, exist_ok=True)
            logger = self._own_logger = WandbLogger(save_dir=trainer.default_root_dir, project=self.project)
            self.prepare(logger)
            logger.log_hyperparams(settings_of(trainer))
        self.run_id = logger.experiment.id
        module = cast(Algorithm, trainer.lightning_module)
        logged = dict(module.latest_metrics) if logger is self._own_logger else {}
        for sample in first_of_each(samples, self.max_samples):
            strength = [f"guidance_{sample['guidance']:g}"] if "guidance" in sample else []
            name = "/".join([split, *filter(None, [sample.get("source")]), *strength, "samples"])
            if self._rows[name] < self.max_rows:
                self._rows[name] += 1
                images = {"images": _images(sample)} if module.network.processing else {}
                logged[name] = self._add(name, _cells(module.finished_steps, sample) | images)
        if logged:
            logger.log_metrics(logged, step=module.finished_steps)

    def _add(self, name: str, cells: dict[str, Any]) -> Any:
        import wandb

        if name not in self._tables:  # In any other mode, logging a table again drops its new rows.
            self._tables[name] = wandb.Table(columns=list(cells), log_mode="INCREMENTAL")
        table = self._tables[name]
        table.add_data(*map(cells.get, table.columns))
        return table


def _images(sample: Sample) -> list[Any] | None:
    """Small copies of the prompt's, and then of those that came later."""
    import wandb

    from lit_rl.text.showing import small

    pictures = dict.fromkeys(pictures_in(sample.get("prompt")) + pictures_in(observed_in(sample)))
    return [wandb.Image(small(picture), file_type="jpg") for picture in list(pictures)[:MAX_IMAGES]] or None


def _cells(step: int, sample: Sample) -> dict[str, Any]:
    """Each column has one type: chats become text, and a missing number is None."""
    sample = sample | {"response": response_of(sample)}
    return (
        {"step": step}
        | {name: as_text(sample[name])[:MAX_CHARACTERS] for name in ("prompt", "response", "label") if name in sample}
        | {"reward": sample.get("reward")}
        | {f"reward/{name}": value for name, value in sample.get("rewards", {}).items()}
        | {f"reward/{name}": str(value)[:MAX_CHARACTERS] for name, value in sample.get("figures", {}).items()}
        | {name: sample.get(name) for name in ("kl", "length", "row")}
    )
