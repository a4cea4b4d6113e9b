"""`strategy="fsdp2"`. Its checkpoints are the single files that every other strategy writes and reads."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import torch
from lightning import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy, StrategyRegistry
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from lit_rl.errors import require
from lit_rl.internals import forget_optimizers, use_data_parallelism_alone
from lit_rl.runs.checkpoint import reloadable_keys
from lit_rl.runs.module import Module
from lit_rl.runs.shards import Shards, whole


class FSDP2Strategy(ModelParallelStrategy):
    """Shards weights, gradients and optimiser state over all ranks. The module is whole again afterwards."""

    shards: Shards | None = None
    # Weights are loaded before they are sharded, and from an ordinary file.
    restore_checkpoint_after_setup = False
    lightning_restore_optimizer = True
    load_checkpoint = Strategy.load_checkpoint
    save_checkpoint = Strategy.save_checkpoint
    load_model_state_dict = Strategy.load_model_state_dict

    def setup_environment(self) -> None:
        use_data_parallelism_alone(self)
        super().setup_environment()

    def setup(self, trainer: Trainer) -> None:
        module, ours = trainer.lightning_module, cast(Module, self.lightning_module)
        require(not list(module.parameters(recurse=False)), "To be sharded, a Parameter must be inside a submodule.")
        for network in filter(None, (ours.network, ours.reference)):
            network.prepare_to_shard()
        self.shards = Shards(module, self.device_mesh["data_parallel"], self.root_device)
        for loop in (
            trainer.fit_loop.epoch_loop.val_loop,
            trainer.validate_loop,
            trainer.test_loop,
            trainer.predict_loop,
        ):
            loop.inference_mode = False  # FSDP reuses what it gathered for evaluation in training.
        Strategy.setup(self, trainer)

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
        module, skipped = cast(nn.Module, self.lightning_module), reloadable_keys(cast(Module, self.lightning_module))
        state = {key: value for key, value in module.state_dict(keep_vars=True).items() if key not in skipped}
        gathered = {place: self._collect(value) for place, value in {id(v): v for v in state.values()}.items()}
        return {key: gathered[id(value)] for key, value in state.items()}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        saved = optimizer.state_dict()
        state = {i: {name: self._collect(x) for name, x in entry.items()} for i, entry in saved["state"].items()}
        return saved | {"state": state}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            state = {i: {k: _shard(x, parameters[i]) for k, x in entry.items()} for i, entry in saved["state"].items()}
            optimizer.load_state_dict(saved | {"state": state})

    def _collect(self, value: Any) -> Any:
        value = whole(value.detach()) if isinstance(value, Tensor) else value
        return None if not self.is_global_zero else value.cpu() if isinstance(value, Tensor) else value

    def on_exception(self, exception: BaseException) -> None:
        self.shards = None  # The other ranks may be gone, so there must be no more gathering.

    def teardown(self) -> None:
        if self.shards is not None:
            self.shards.restore(cast(nn.Module, self.lightning_module))
            self.shards = None
            forget_optimizers(self)
        Strategy.teardown(self)


def _shard(value: Any, parameter: DTensor) -> Any:
    if not isinstance(value, Tensor) or value.shape != parameter.shape:
        return value
    return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)


StrategyRegistry.register("fsdp2", FSDP2Strategy, description="FSDP2 for lit_rl's modules", override=True)
