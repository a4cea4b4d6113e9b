"""A module's weights, divided among the ranks by FSDP2.

Each transformer layer is a unit that is gathered while it runs. Everything else (embeddings, output heads,
value heads) is one root unit, gathered for a whole pass, because the tiled head reads its weights directly.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from lit_rl.models.network import Network, layer_stacks
from lit_rl.models.sharing import sharing_copy


def whole(value: Any) -> Any:
    """A sharded tensor in one piece, or anything else as it is. All ranks must call it."""
    return value.full_tensor() if isinstance(value, DTensor) else value


class Shards(nn.Module):
    """Stands sharded copies in for a module's parts, until `restore` puts the weights back in the originals."""

    def __init__(self, module: nn.Module, mesh: DeviceMesh, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.originals = dict(module.named_children())
        # A reference may share frozen parameters with the policy, and two FSDP units may not.
        self.parts = nn.ModuleDict({name: sharing_copy(part) for name, part in self.originals.items()})
        for name, part in self.parts.items():
            setattr(module, name, part)
            if isinstance(part, Network):
                part.sharded = True
        for part in self.originals.values():
            for parameter in part.parameters():
                parameter.data = parameter.new_empty(0)

        self.stacks: list[Any] = layer_stacks(self.parts)
        for number, stack in enumerate(self.stacks):
            for i, layer in enumerate(stack):
                unit: Any = fully_shard(layer, mesh=mesh, reshard_after_forward=True)
                # By default FSDP prefetches whatever ran before, which differs between ranks.
                unit.set_modules_to_backward_prefetch([stack[max(i - 1, 0)]])
            stack[0].register_forward_pre_hook(partial(self._wait_for_turn, number), prepend=True)
        fully_shard(self, mesh=mesh, reshard_after_forward=False)

    def forward(self, action: Callable[[], Any]) -> Any:
        result = action()
        self.serve()
        return result

    def serve(self) -> None:
        """Lend this rank's shards to the others' passes, until they have none left to make."""
        self._wait_for_turn(len(self.stacks))

    def _wait_for_turn(self, wanted: int, *_: Any) -> None:
        """Ranks make different passes, as their responses end at different times, but must gather together.

        So they agree on one stack of layers, and those that do not need it only take part in its gathers.
        """
        while True:
            choice = torch.tensor(wanted, device=self.device)
            dist.all_reduce(choice, dist.ReduceOp.MIN)
            if int(choice) == wanted:
                return
            for layer in self.stacks[int(choice)]:
                layer.unshard()
                layer.reshard()

    def restore(self, module: nn.Module) -> None:
        for name, original in self.originals.items():
            for ours, theirs in zip(_tensors(original), _tensors(self.parts[name]), strict=True):
                ours.data = whole(theirs.detach()).cpu()
            setattr(module, name, original)


def _tensors(part: nn.Module) -> list[Tensor]:
    return [*part.parameters(), *part.buffers()]
