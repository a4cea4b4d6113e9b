"""Serves prepared splits to the Trainer, and knows which row training has reached."""

import warnings
from typing import Any, cast

from lightning import LightningDataModule

from lit_rl.algorithms.base import Algorithm
from lit_rl.datamodules.serving.loader import Loader, Position
from lit_rl.datamodules.serving.store import Split
from lit_rl.errors import require
from lit_rl.runs.ranks import gather
from lit_rl.training.needs import Findings
from lit_rl.types import Batch, View


class Serving(LightningDataModule):
    def __init__(self, batch_size: int, shuffle: bool, seed: int) -> None:
        super().__init__()
        self.batch_size, self.shuffle, self.seed = batch_size, shuffle, seed
        self.splits: dict[str, dict[str, Split]] = {}
        self.findings = Findings()  # for the module to read
        self.view: View | None = "prompts"  # the algorithm's, for `example` to consult; None while predicting
        self._anchor = 0, Position()  # a step, and where the data stood before it

    def prepare_for(self, module: Algorithm, stage: str) -> None:
        """Fill `splits` with what `module.needs()` for this stage, and `findings`."""
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        if self.trainer.global_step == 0:
            self._anchor = 0, Position()
        require(
            len(set(gather(self.trainer, lambda: self._prepared(stage)))) == 1,
            "The training stream gives each rank different rows. Give all ranks the whole stream, with the same seed "
            "for any shuffling: the data module divides it among them.",
        )

    def _prepared(self, stage: str) -> str | None:
        """Prepare the data, and return the digest of a stream's first rows."""
        self.prepare_for(self.module, stage)
        train = self.splits.get("train", {}).get("")
        return train.digest if train and train.streamed else None

    @property
    def module(self) -> Algorithm:
        require(self.trainer, "A data module gets its tokenizer from the model. Pass both to the Trainer.")
        return cast(Algorithm, self.trainer and self.trainer.lightning_module)

    def _loaders(self, split: str, **options: Any) -> list[Loader]:
        assert self.trainer is not None
        if self.view == "scored" and (train := self.splits.get("train")):
            options["standardise"] = train[""].summary.score_mean, train[""].summary.score_std or 1.0
        ranks = self.trainer.global_rank, self.trainer.world_size
        return [Loader(part, self.batch_size, *ranks, name, **options) for name, part in self.splits[split].items()]

    def train_dataloader(self) -> Loader:
        trainer: Any = self.trainer
        repeats = bool(trainer.overfit_batches)  # Overfitting repeats the first batches.
        seed = self.seed + self.module.needs().earlier_fits if self.shuffle and not repeats else None
        return self._loaders("train", seed=seed, position=self._position, repeats=repeats)[0]

    def val_dataloader(self) -> list[Loader]:
        return self._loaders("validation")

    def test_dataloader(self) -> list[Loader]:
        return self._loaders("test")

    def predict_dataloader(self) -> list[Loader]:
        return self._loaders("predict")

    def batch_at(self, step: int) -> Batch:
        """This rank's training batch for the current global step or a later one, as the loader will serve it."""
        return self.train_dataloader().batch(self._position(step))

    def spare_batch(self, step: int, attempt: int) -> Batch:
        """This rank's share of a further batch of training rows, which leaves the data's position where it is.

        Attempts count from 0. While the data has other rows, none is in the step's batch or an earlier attempt's.
        """
        return self.train_dataloader().spare(self._position(step), step, attempt)

    def _batches_per_epoch(self) -> int:
        assert self.trainer is not None
        limit, batches = self.trainer.limit_train_batches, self.train_dataloader().batches_from(0)
        return max(min(limit, batches) if isinstance(limit, int) else int(limit * batches), 1)

    def _batch_number(self, row: int) -> int:
        """Counted back from the epoch's end, so that the epoch ends on its last row at any batch size."""
        loader = self.train_dataloader()
        return loader.batches_from(0) - loader.batches_from(row)

    def _position(self, step: int | None = None) -> Position:
        """Where the data stands before a step, by default the current one."""
        assert self.trainer is not None
        anchored, (epoch, row) = self._anchor
        # Lightning may fetch a stream's first batch before it has restored the step.
        taken = max((self.trainer.global_step if step is None else step) - anchored, 0)
        size = self.train_dataloader().global_size
        # A stream may end before that step.
        self.splits["train"][""].size(min(row + taken * size, self._batches_per_epoch() * size) + 1)
        epochs, batch = divmod(self._batch_number(row) + taken, self._batches_per_epoch())
        return Position(epoch + epochs, batch * size) if epochs else Position(epoch, row + taken * size)

    def state_dict(self) -> dict[str, Any]:
        if "train" not in self.splits:
            return {}
        loader = self.train_dataloader()
        order = f"{loader.split.digest}:{loader.seed}"
        state = {"position": list(self._position()), "global_batch": loader.global_size, "data": order}
        return state | ({"stream": loader.split.state()} if loader.split.streamed else {})

    def resume_from(self, checkpoint: dict[str, Any], may_lengthen: bool) -> tuple[int, int]:
        """Go on from the saved position. Returns the epoch and the batch within it.

        The module calls this, since `load_state_dict` comes too late to place Lightning's loops. Unless the run
        `may_lengthen`, an epoch cannot start again.
        """
        saved, now = checkpoint.get(type(self).__qualname__, {}), self.state_dict()
        epoch, row = saved.get("position", (0, 0))
        if saved.get("data") != now["data"]:
            require(
                may_lengthen or not row,
                "The training data or its order has changed since the checkpoint, so the epoch must start again, and "
                "the learning rate would reach 0 before it ends. Give the original data, or set max_steps.",
            )
            row = 0  # The saved row is a place in another order, so going on from it would skip rows.
            warnings.warn(
                "The training data or its order has changed since the checkpoint. The epoch starts again, so that no "
                "row is skipped.",
                stacklevel=1,
            )
        elif "stream" in saved:
            self.splits["train"][""].restore(saved["stream"])
        if saved and saved["global_batch"] != now["global_batch"]:
            warnings.warn(
                f"The global batch has changed from {saved['global_batch']} to {now['global_batch']} rows. Going on "
                f"from row {row}, but the run will differ from an uninterrupted one.",
                stacklevel=1,
            )
        if self._batch_number(row) >= self._batches_per_epoch():
            epoch, row = epoch + 1, 0
        self._anchor = checkpoint["global_step"], Position(epoch, row)
        return epoch, self._batch_number(row)
