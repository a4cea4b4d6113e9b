"""What a sharded model has outside its layers: above all its embeddings and its output head.

The tiled head reads its weights directly, so they are gathered for a whole pass. With a large vocabulary they weigh as
much as many layers, so a backward pass lets go of them as soon as it is past their last use.
"""

from typing import Any, cast

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from lit_rl.models.network import Network, layer_stacks


class Ends(nn.Module):
    """An FSDP unit that is gathered by hand. Networks that share weights, as with LoRA, must be in the same one."""

    def __init__(self, networks: list[Network], policy: Network, mesh: DeviceMesh) -> None:
        super().__init__()
        self.networks, self.is_armed = nn.ModuleList(networks), False
        fully_shard(self, mesh=mesh, reshard_after_forward=False, ignored_params=already_sharded(self))
        if not any(p.requires_grad for p in self.parameters()):  # A reference's head is used after the policy's layers.
            layer_stacks(policy)[-1][-1].register_forward_hook(self._release_in_backward)
        elif networks == [policy] and type(embeddings := policy.core.get_input_embeddings()) is nn.Embedding:
            embeddings.register_forward_hook(self._release_in_backward)  # Their gradient does not need their values.

    def gather(self) -> None:
        cast(FSDPModule, self).unshard()
        self.is_armed = False

    def release(self, *_: Any) -> None:
        cast(FSDPModule, self).reshard()

    def _release_in_backward(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        """Only a pass's first call counts. Autograd reaches that one when it has done all that came later."""
        if not self.is_armed and isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(self.release)
            self.is_armed = True


def ends_of(networks: list[Network], mesh: DeviceMesh) -> nn.ModuleList:
    """The first of `networks` is the one that trains."""
    policy, own = networks[0], set(networks[0].parameters())
    sharing = [network for network in networks if own & set(network.parameters())]
    apart = [[network] for network in networks if network not in sharing]
    return nn.ModuleList(Ends(group, policy, mesh) for group in (sharing, *apart))


def already_sharded(module: nn.Module) -> set[nn.Parameter]:
    return {p for p in module.parameters() if isinstance(p, DTensor)}
