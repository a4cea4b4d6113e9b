"""The LightningCLI behind `fit`, `validate` and `test`. `predict`, `preview` and `plan` extend it."""

from pathlib import Path
from typing import Any

from lightning import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_rl.algorithms.base import Algorithm
from lit_rl.callbacks import HealthMonitor, MetricsLogger, SafeCheckpoint, SampleLogger, StepProgressBar, WandbTables
from lit_rl.cli.arguments import ALIASES, STORED, checkpoint_flag, complete
from lit_rl.cli.parser import Parser
from lit_rl.cli.quiet import quieten
from lit_rl.cli.run_folder import ConfigAndExport, of_this_trial
from lit_rl.errors import UsageError, require
from lit_rl.loading import load, locate, stored_class
from lit_rl.rewards.base import Reward
from lit_rl.runs.checkpoint import read_checkpoint
from lit_rl.runs.folder import BEST, EXPORT, LAST
from lit_rl.runs.manifest import MANIFEST_FILE
from lit_rl.runs.owner import refuse_if_used

TRAINER_DEFAULTS = {"logger": False, "enable_model_summary": False, "log_every_n_steps": 1}
CALLBACKS = {"checkpoint": SafeCheckpoint, "health": HealthMonitor, "samples": SampleLogger}
# What to add to the errors that Lightning raises about its settings once a run has begun.
TRAINER_MENDS = {
    "has no logger": "metrics.csv already has train/lr. For a logger too, add --trainer.logger true.",
    "`val_check_interval`": "That is --trainer.check_val_every_n_epoch null.",
}


class App(LightningCLI):
    """One command. Constructing it runs it."""

    def __init__(self, command: str, args: list[str]) -> None:
        quieten()
        self.command, self.args = command, complete(args)
        self.checkpoint: Path | None = None
        self.home = Path.cwd()  # Importing or constructing the user's classes may change it.
        super().__init__(
            Algorithm,
            LightningDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={"prog": f"lit-rl {command}"},
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,  # It would let a checkpoint override the command line.
            run=False,
        )
        self.run()

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A run folder, a checkpoint or an export; or `last` or `best` of this run folder. "
            "`fit --ckpt_path last` resumes, or starts afresh if there is nothing to resume.",
        )
        for name, callback in CALLBACKS.items():
            parser.add_class_arguments(callback, name)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self.args)
        self.config["ckpt_path"] = self.config["ckpt_path"] or checkpoint_flag(self.args)
        for name, value in self.config.items():
            if type(value).__name__ == "NestedArg":  # jsonargparse leaves these in settings of any type.
                flag = name.replace(".init_args", "")
                raise UsageError(f"Give --{flag} as one value, such as '{{{value.key}: {value.val}}}'.")

    def before_instantiate_classes(self) -> None:
        """Settle the run folder and the checkpoint before any model is loaded."""
        given, trainer = self.config["ckpt_path"], self.config["trainer"]
        if trainer["default_root_dir"] is None:
            trainer["default_root_dir"] = f"runs/{self.config['model.class_path'].rpartition('.')[2].lower()}"
        root = of_this_trial(Path(trainer["default_root_dir"]).expanduser())
        trainer["default_root_dir"] = str(root)
        root = self.root = self.home / root
        if given == "last" and self.command in ("fit", "preview", "plan") and not (root / LAST).exists():
            given = None
        if given is not None:
            self.checkpoint = locate(
                root / ALIASES[given] if given in ALIASES else self.home / Path(given).expanduser()
            )
        if self.command != "fit":
            return
        require(
            self.config["checkpoint.monitor"] is None or trainer["enable_checkpointing"] is not False,
            "--checkpoint.monitor keeps the best checkpoint, so it needs checkpoints. Turn enable_checkpointing on.",
        )
        refuse_if_used(root, self.checkpoint, (LAST, BEST, f"{EXPORT}/{MANIFEST_FILE}"))
        if self.checkpoint is not None:
            require(
                self.checkpoint.is_file(),
                f"{self.checkpoint} is an export, which has no optimiser to resume. Train from it with --model.policy.",
            )
            read_checkpoint(self.checkpoint)  # A damaged file is named before the model loads.

    def instantiate_classes(self) -> None:
        errors: list[Exception] = []

        def build_reward(cls: Any, /, **arguments: Any) -> Reward:
            try:
                return cls(**arguments)
            except Exception as error:
                errors.append(error)
                raise

        self.parser.add_instantiator(self._build_module, Algorithm)
        self.parser.add_instantiator(build_reward, Reward)
        try:
            super().instantiate_classes()
        except ValueError:
            if not errors:
                raise
            # Of a lone reward, jsonargparse keeps only that it is no list, and prints every setting with that.
            raise errors[0] from errors[0].__cause__

    def _build_module(self, cls: Any, /, **arguments: Any) -> Algorithm:
        stored = arguments.get(cls.network_argument) == STORED
        if self.checkpoint is None or (self.command == "fit" and not stored):
            return cls(**arguments)
        found = stored_class(self.checkpoint)[0]
        require(
            issubclass(cls, found) or issubclass(found, cls),
            f"{self.checkpoint} is from {found.__name__}, but --model is {cls.__name__}. To start {cls.__name__} "
            f"from it, export it and give the export as --model.{cls.network_argument}.",
        )
        # An export is itself the model, and a checkpoint holds whatever was given as an object.
        spent = [name for name in ("tokenizer", "lora") if not arguments.get(name)]
        if stored:
            spent.append(cls.network_argument)
        if self.checkpoint.is_dir():
            spent = [cls.network_argument, "tokenizer", "lora", "quantize"]
        return load(self.checkpoint, **{name: value for name, value in arguments.items() if name not in spent})

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings: Any = dict(vars(self.config_init["trainer"])) | kwargs
        given = settings["callbacks"] or []
        callbacks: list[Callback] = list(given) if isinstance(given, list) else [given]
        defaults = [MetricsLogger(), self.config_init["samples"], self.config_init["health"]]
        if settings["enable_checkpointing"] is not False:
            defaults.append(self.config_init["checkpoint"])
        if settings["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            defaults.append(StepProgressBar())
        callbacks += [new for new in defaults if not any(isinstance(c, type(new)) for c in callbacks)]
        try:
            trainer = self.trainer_class(**settings | {"callbacks": callbacks, "default_root_dir": self.root})
        except (ValueError, ImportError, MisconfigurationException) as error:
            mend = "its accelerator and devices" if settings["strategy"] == "auto" else "that strategy is ddp or fsdp2"
            raise UsageError(f"The Trainer cannot start. Check {mend}. ({error})") from error
        self._prepare_wandb(trainer, callbacks)
        return trainer

    def _prepare_wandb(self, trainer: Trainer, callbacks: list[Callback]) -> None:
        """Lightning starts its loggers before any callback can speak, and before it reads the checkpoint."""
        tables = next((callback for callback in callbacks if isinstance(callback, WandbTables)), WandbTables())
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                if self.command == "fit" and self.checkpoint is not None:
                    tables.run_id = read_checkpoint(self.checkpoint)["callbacks"].get(tables.state_key, {}).get("id")
                tables.prepare(logger)

    def run(self) -> None:
        if self.command != "fit":
            self.model.loaded_from = self.checkpoint and str(self.checkpoint)
            getattr(self.trainer, self.command)(self.model, datamodule=self.datamodule)
            return
        saved = self.config.clone()
        saved["ckpt_path"] = None
        files = ConfigAndExport(self.parser.dump(saved, skip_none=False))
        if not self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            self.trainer.callbacks.insert(0, files)  # type: ignore[attr-defined]
        rank_zero_info(f"Run folder: {self.trainer.default_root_dir}")
        try:
            self.trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=self.checkpoint, weights_only=True)
        except (ValueError, MisconfigurationException) as error:
            mends = [mend for sign, mend in TRAINER_MENDS.items() if sign in str(error)]
            if mends or isinstance(error, MisconfigurationException):
                raise UsageError(" ".join([str(error), *mends])) from error
            raise


def run(command: str, args: list[str]) -> None:
    App(command, args)
