"""The layers of a sharded model, and how ranks that make different passes still gather them together."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.pytorch_utils import Conv1D

from lit_rl.models.network import Network
from lit_rl.models.precision import kept_in_fp32

# Sampling keeps its layers gathered if they take at most this share of a GPU's free memory, or these bytes on a CPU.
GPU_SHARE, CPU_ROOM = 1 / 2, 2**25
# Some families compute these with autocast off, and peft casts an adapter's input to the adapter's type.
_AS_THEY_ARE = re.compile(r"(^|\.)(gate|router|dt_proj|lora_\w+)(\.|$)")


class Products(nn.ModuleList):
    """A layer's linear parts, as a unit of their own that is gathered in autocast's type.

    Autocast would round them anyway, so no result changes. Norms and routers are gathered as they are.
    """

    def forward(self, layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return layer(*args, **kwargs)


class Stack(nn.Module):
    """One list of layers. Each is gathered while it runs, unless all of them are `kept`."""

    def __init__(self, layers: nn.ModuleList, network: Network, mesh: DeviceMesh) -> None:
        super().__init__()
        self.is_sampling: Callable[[], bool] = lambda: network.is_sampling
        self.units: list[list[Any]] = []  # of each layer, in the order in which they are gathered
        self.products = nn.ModuleList()
        self.bytes, self.done = 0, len(layers)  # `done` counts the layers that the present pass is through
        self.kept: bool | None = None  # None until a rank has sampled
        narrow = network.gathered_dtype
        wide = {id(network.core.get_parameter(name)) for name in _kept_weights(network, narrow)}
        for number, layer in enumerate(layers):
            products = Products(_narrowed(layer, wide) if narrow else ())
            self.bytes += sum(p.nbytes for p in layer.parameters()) - sum(p.nbytes for p in products.parameters()) // 2
            if products:
                policy = MixedPrecisionPolicy(narrow, torch.float32, cast_forward_inputs=False)
                fully_shard(products, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
                layer.forward = partial(products, layer.forward)
                self.products.append(products)
            fully_shard(layer, mesh=mesh, reshard_after_forward=True, ignored_params=set(products.parameters()))
            layer.register_forward_hook(partial(self._passed, number))
            self.units.append([layer, products] if products else [layer])
            # By default FSDP prefetches whatever ran before, which differs between ranks. A CPU gains nothing by it.
            for unit in self.units[-1]:
                ahead = [unit] if mesh.device_type == "cpu" else self.units[max(number - 1, 0)]
                unit.set_modules_to_backward_prefetch(ahead)

    def _passed(self, number: int, *_: Any) -> None:
        self.done = number + 1

    def finish(self) -> None:
        """Take part in the gathers that are left of the others' pass, which this rank does not make or has given up."""
        for units in () if self.kept else self.units[self.done :]:
            for unit in units:
                unit.unshard()
                unit.reshard()
            self.done += 1

    def keep_if_it_fits(self, device: torch.device) -> None:
        """All ranks must call it."""
        fits = torch.tensor(int(self.bytes <= _room(device)), device=device)
        dist.all_reduce(fits, dist.ReduceOp.MIN)
        self.kept = bool(fits)
        for unit in (unit for units in self.units for unit in units) if self.kept else ():
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()

    def release(self) -> None:
        for unit in (unit for units in self.units for unit in units) if self.kept else ():
            unit.set_reshard_after_forward(True, recurse=False)
            unit.reshard()
        self.kept, self.done = None, len(self.units)


def wait_for_turn(stacks: Any, wanted: int, device: torch.device) -> None:
    """Ranks make different passes, as their responses end at different times, but must gather together.

    So they agree on one stack, and those that do not need it only take part in its gathers. A rank that `wanted` the
    number after the last returns when all have no passes left to make.
    """
    for stack in stacks:
        stack.finish()
    own = stacks[wanted] if wanted < len(stacks) else None
    while not (own and own.kept):
        choice = torch.tensor(2 * wanted + (not (own and own.is_sampling())), device=device)
        dist.all_reduce(choice, dist.ReduceOp.MIN)
        number, is_single = divmod(int(choice), 2)
        if number == len(stacks):
            return
        stack = stacks[number]
        if stack.kept is None and not is_single:
            stack.keep_if_it_fits(device)
        stack.done = 0
        if stack is own:
            return
        stack.finish()


def _room(device: torch.device) -> float:
    if device.type != "cuda":
        return CPU_ROOM
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return GPU_SHARE * (torch.cuda.mem_get_info(device)[0] + cached)


def _kept_weights(network: Network, narrow: torch.dtype | None) -> set[str]:
    return kept_in_fp32(network.core, narrow) & dict(network.core.named_parameters()).keys() if narrow else set()


def _narrowed(layer: nn.Module, wide: set[int]) -> list[nn.Module]:
    plain = ((name, part) for name, part in layer.named_modules() if type(part) in (nn.Linear, Conv1D))
    return [
        part
        for name, part in plain
        if part.weight.dtype == torch.float32 and id(part.weight) not in wide and not _AS_THEY_ARE.search(name)
    ]
