"""`strategy="fsdp2"`. Its checkpoints are the single files that every other strategy writes and reads."""

import gc
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from lightning import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy, StrategyRegistry
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lit_rl.errors import require
from lit_rl.internals import forget_optimizers, use_data_parallelism_alone
from lit_rl.models.allocator import return_freed_memory
from lit_rl.models.deferred import load_deferred, unread_state
from lit_rl.models.quantize import is_quantised
from lit_rl.runs.checkpoint import CheckedIO, read_checkpoint, reloadable_keys
from lit_rl.runs.collecting import collect
from lit_rl.runs.module import Module
from lit_rl.runs.ranks import gather, on_first_rank, with_weights
from lit_rl.runs.saving import write
from lit_rl.runs.shards import Shards, own_rows

WORTH_COLLECTING = 2**24  # weights. FSDP's objects refer to each other, so only the garbage collector frees the shards.


def will_shard(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, FSDP2Strategy)


class FSDP2Strategy(ModelParallelStrategy):
    """Shards weights, gradients and optimiser state over all ranks.

    Whatever must be whole lies in a mapped file: a checkpoint as it is read or written, and the module afterwards.
    """

    shards: Shards | None = None
    _abandoned: Shards | None = None
    # A checkpoint only tells the weights where to read from, before they are sharded.
    restore_checkpoint_after_setup = False
    lightning_restore_optimizer = True

    @property
    def _module(self) -> Any:
        return self.lightning_module

    def setup_environment(self) -> None:
        use_data_parallelism_alone(self)
        super().setup_environment()

    def setup(self, trainer: Trainer) -> None:
        module = self._module
        require(not list(module.parameters(recurse=False)), "To be sharded, a Parameter must be inside a submodule.")
        if self.root_device.type == "cpu":
            return_freed_memory()
        names = dict(module.named_parameters(remove_duplicate=False)) if trainer.state.fn == "fit" else {}
        unchanging = reloadable_keys(module)
        narrow = torch.bfloat16 if trainer.precision == "bf16-mixed" else None
        self.shards = Shards(module, self.device_mesh["data_parallel"], self.root_device, narrow)
        for loop in (
            trainer.fit_loop.epoch_loop.val_loop,
            trainer.validate_loop,
            trainer.test_loop,
            trainer.predict_loop,
        ):
            loop.inference_mode = False  # FSDP reuses what it gathered for evaluation in training.
        Strategy.setup(self, trainer)
        with torch.no_grad():
            with_weights(trainer, lambda: gather(trainer, partial(_check_networks, module)))
        self.shards.empty_originals(name for name in names if name not in unchanging)

    def with_weights(self, action: Callable[[], Any]) -> Any:
        """Run `action` with the root unit gathered. All ranks must call it."""
        assert self.shards is not None
        result = self.shards(action)
        if not torch.is_grad_enabled():
            cast(FSDPModule, self.shards).reshard()
        return result

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.with_weights(partial(super().training_step, *args, **kwargs))

    def lightning_module_state_dict(self) -> dict[str, Any]:
        skipped = reloadable_keys(self._module)
        state = {key: value for key, value in unread_state(self._module).items() if key not in skipped}
        for name, layer in self._module.named_modules(remove_duplicate=False):
            if is_quantised(layer) and f"{name}.weight" in state:
                state |= {f"{name}.weight.{k}": x for k, x in layer.quant_state.as_dict(packed=True).items()}
        return self._collect([state])[0]

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        saved = optimizer.state_dict()
        return saved | {"state": dict(zip(saved["state"], self._collect(list(saved["state"].values())), strict=True))}

    def _collect(self, states: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """With their tensors whole on the first rank. Tied weights stay one tensor."""
        trainer = self._module.trainer
        sharded = {id(x): x for state in states for x in state.values() if isinstance(x, DTensor)}
        found = dict(zip(sharded, collect(trainer, list(sharded.values()), trainer.default_root_dir), strict=True))
        return [{key: found[id(x)] if id(x) in found else _on_cpu(x) for key, x in state.items()} for state in states]

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Lightning would first make the whole file in memory."""
        if self._is_plain_file(filepath) and storage_options is None:
            on_first_rank(self._module.trainer, lambda: write(checkpoint, Path(filepath)))
        else:
            Strategy.save_checkpoint(self, checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if self._is_plain_file(checkpoint_path) and weights_only is not False:
            return read_checkpoint(checkpoint_path)
        return Strategy.load_checkpoint(self, checkpoint_path, weights_only)

    def _is_plain_file(self, path: Any) -> bool:
        return type(self.checkpoint_io) is CheckedIO and "://" not in os.fspath(path)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        load_deferred(self._module, checkpoint["state_dict"])

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            state = {i: {k: _shard(x, parameters[i]) for k, x in entry.items()} for i, entry in saved["state"].items()}
            optimizer.load_state_dict(saved | {"state": state})

    def on_exception(self, exception: BaseException) -> None:
        # The other ranks may be gone, so there must be no more gathering.
        self._abandoned, self.shards = self.shards, None

    def teardown(self) -> None:
        """Lightning's moves the module, which would read every weight of the originals. So they come back after it."""
        if (shards := self.shards or self._abandoned) is None:
            for part in (self.precision_plugin, self.accelerator, self.checkpoint_io):
                cast(Any, part).teardown()
            return
        trainer, size = self._module.trainer, sum(p.numel() for p in shards.parameters())
        if self.shards:
            forget_optimizers(self)
            shards.write_back(partial(collect, trainer, near=trainer.default_root_dir, for_all=True))
        Strategy.teardown(self)
        if self.shards or not shards.emptied:
            shards.put_back(cast(nn.Module, self._module))
        self.shards = self._abandoned = shards = None
        if size > WORTH_COLLECTING:
            gc.collect()


def _check_networks(module: Module) -> None:
    for network in filter(None, (module.network, module.reference)):
        with network.sampling():  # The trials, too, are many small passes.
            network.check_sharded()


def _on_cpu(value: Any) -> Any:
    return value.detach().cpu() if isinstance(value, Tensor) else value


def _shard(value: Any, parameter: DTensor) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.shape != parameter.shape:
        return value.clone()
    return own_rows(value, parameter.device_mesh, parameter.device)


StrategyRegistry.register("fsdp2", FSDP2Strategy, description="FSDP2 for lit_rl's modules", override=True)
