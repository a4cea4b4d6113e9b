"""A module's weights, divided among the ranks by FSDP2. A rank reads only its own rows of each.

Each transformer layer is gathered while it runs (stacks.py). The rest of a model (ends.py), and the root unit with any
value heads, are gathered for a whole pass.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from lit_rl.models.deferred import settle, stored
from lit_rl.models.network import Network, layer_stacks
from lit_rl.models.quantize import is_quantised, packed_weight
from lit_rl.runs.ends import already_sharded, ends_of
from lit_rl.runs.stacks import Stack, wait_for_turn


def whole(value: Any) -> Any:
    """A sharded tensor in one piece, or anything else as it is. All ranks must call it."""
    return value.full_tensor() if isinstance(value, DTensor) else value


def own_rows(values: Tensor, mesh: DeviceMesh, device: torch.device, dtype: torch.dtype | None = None) -> DTensor:
    """A copy of this rank's shard. The rest of `values` is never touched."""
    height = -(-len(values) // mesh.size())
    rows = values[mesh.get_local_rank() * height :][:height]
    rows = rows.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
    like = torch.empty(values.shape, device="meta")
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=like.shape, stride=like.stride())


class Shards(nn.Module):
    """Stands sharded copies in for a module's parts, until `put_back`.

    Args:
        narrow: Autocast's type, if it is on.
    """

    def __init__(self, module: nn.Module, mesh: DeviceMesh, device: torch.device, narrow: torch.dtype | None) -> None:
        super().__init__()
        self.device, self.originals = device, dict(module.named_children())
        weights = dict(module.named_parameters(remove_duplicate=False))
        self.emptied: dict[str, nn.Parameter] = {}
        self.parts = _blank_copies(self.originals)
        self.stacks: Any = nn.ModuleList()
        networks = [part for part in self.parts.modules() if isinstance(part, Network)]
        networks.sort(key=lambda network: not any(p.requires_grad for p in network.parameters()))
        for network in networks:
            network.sharded, network.gathered_dtype = True, narrow
            for layers in layer_stacks(network):
                number = len(self.stacks)
                self.stacks.append(Stack(layers, network, mesh))
                layers[0].register_forward_pre_hook(lambda *_, n=number: self._wait_for_turn(n), prepend=True)
        self.ends: Any = ends_of(networks, mesh)
        fully_shard(self, mesh=mesh, reshard_after_forward=False, ignored_params=already_sharded(self))
        self._fill(module, weights, mesh)
        for name, part in self.parts.items():
            setattr(module, name, part)

    def empty_originals(self, changing: Iterable[str]) -> None:
        """Let go of the first values of the weights that may change, until `write_back`."""
        weights = dict(nn.ModuleDict(self.originals).named_parameters(remove_duplicate=False))
        self.emptied = {name: weights[name] for name in changing}
        for weight in self.emptied.values():
            settle(weight, torch.empty(0, dtype=weight.dtype))

    def _fill(self, module: nn.Module, weights: dict[str, nn.Parameter], mesh: DeviceMesh) -> None:
        """A weight that the policy and its reference share, as a LoRA base, is read once and held once."""
        rows: dict[int, tuple[DTensor, Any]] = {}
        filled: dict[Tensor, nn.Parameter] = {}
        for name, blank in list(self.parts.named_parameters(remove_duplicate=False)):
            path, _, attribute = name.rpartition(".")
            layer, weight = self.parts.get_submodule(path), weights[name]
            packed = is_quantised(layer) and attribute == "weight"
            if id(weight) not in rows:
                values, scales = packed_weight(module.get_submodule(path)) if packed else (stored(weight), None)
                if scales:  # They are a few hundredths of the weight, and each rank has them all.
                    (scales := copy.deepcopy(scales)).to(self.device)
                rows[id(weight)] = own_rows(values, mesh, self.device, weight.dtype), scales
            shard, scales = rows[id(weight)]
            if blank not in filled:
                filled[blank] = nn.Parameter(shard, blank.requires_grad)
            setattr(layer, attribute, filled[blank])
            if packed:
                layer.quant_state = scales

    def forward(self, action: Callable[[], Any]) -> Any:
        for ends in self.ends:
            ends.gather()
        result = action()
        self.serve()
        for part in (*self.stacks, *(() if torch.is_grad_enabled() else self.ends)):
            part.release()
        return result

    def serve(self) -> None:
        """Lend this rank's shards to the others' passes, until they have none left to make."""
        self._wait_for_turn(len(self.stacks))

    def _wait_for_turn(self, wanted: int) -> None:
        wait_for_turn(self.stacks, wanted, self.device)

    def write_back(self, collect: Callable[[list[Tensor]], list[Tensor]]) -> None:
        """Fill the originals again, and let go of the shards."""
        names = {id(weight): name for name, weight in self.emptied.items()}.values()
        for name, values in zip(names, collect([self.parts.get_parameter(name) for name in names]), strict=True):
            self.emptied[name].data = values
        for name, original in self.originals.items():
            for ours, theirs in zip(original.buffers(), self.parts[name].buffers(), strict=True):
                ours.data = theirs.cpu()
            for child, _ in list(self.parts[name].named_children()):  # A sampler may still hold the part itself.
                delattr(self.parts[name], child)

    def put_back(self, module: nn.Module) -> None:
        for name, original in self.originals.items():
            setattr(module, name, original)


def _blank_copies(parts: dict[str, nn.Module]) -> nn.ModuleDict:
    """With weights on the meta device. Parts may share those outside their layers, but two layers may share none."""
    copies, in_root = nn.ModuleDict(), dict[int, Any]()
    for name, part in parts.items():
        blanks = {
            id(p): nn.Parameter(torch.empty(p.shape, dtype=p.dtype, device="meta"), p.requires_grad)
            for p in part.parameters()
        }
        in_layers = {id(p) for layers in layer_stacks(part) for p in layers.parameters()}
        in_root = {place: blank for place, blank in blanks.items() if place not in in_layers} | in_root
        sight = getattr(part, "sight", None)  # A policy and its reference go on sharing their pictures' features.
        copies[name] = copy.deepcopy(part, blanks | in_root | {id(sight): sight})
    return copies
