"""Holds a long beginning from one pass to the next, where the rows that share it need three passes or more.

The first pass computes the trunk with its own rows, and keeps what later tokens read of it: each layer's keys and
values, or its recurrent state. The passes in between take those as given, and their gradients add up on them. The last
pass computes the trunk again, and sends those gradients back through it along with its own. So the trunk is computed
twice, or once where there is no gradient, and each micro-batch is still one forward and one backward pass.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lit_rl.errors import require

States = dict[Hashable, Tensor]


@dataclass(eq=False)
class Trunk:
    """The `ids` that several micro-batches begin with, and what each reader holds of them."""

    ids: Tensor
    held: dict[Hashable, States] = field(default_factory=dict)

    def check_settled(self) -> None:
        require(
            all(state.grad is None for states in self.held.values() for state in states.values()),
            "Several micro-batches share a long prompt, whose gradient is completed by the last of them. That one "
            "did not go through the policy. Keep the order of `micro_batches`, and run the policy on each.",
        )


@dataclass(eq=False)
class Visit:
    """One micro-batch's visit to a trunk. It has all its own tokens too, so a model is free to ignore this."""

    trunk: Trunk
    is_last: bool
    _readers: set[Hashable] = field(default_factory=set)

    def take(self, network: Hashable) -> "Carrier | None":
        """Only a network's first pass over these rows gets it. A second may be meant to differ, as without LoRA."""
        trains, held = torch.is_grad_enabled(), self.trunk.held
        if (reader := (network, trains)) in self._readers:
            return None
        self._readers.add(reader)
        if not self.is_last:
            states = held.setdefault(reader, {})
            return Carrier(len(self.trunk.ids), states, given=bool(states), settles=False)
        states = held.get(reader) if trains else held.pop(reader, None)
        return Carrier(len(self.trunk.ids), states, given=not trains, settles=trains) if states else None


@dataclass
class Carrier:
    """One pass's access to a trunk of this `length`. If its states are `given`, the pass leaves its tokens out."""

    length: int
    states: States
    given: bool
    settles: bool

    def computed(self, name: Hashable, own: Tensor) -> Tensor:
        """Show it a state of the trunk that this pass has computed, and go on with the result."""
        if not self.settles:
            if name not in self.states:  # A layer may be recomputed.
                # In fp32, so that the gradients of many passes add up without loss.
                self.states[name] = own.detach().to(torch.float32, copy=True).requires_grad_(own.requires_grad)
        elif name in self.states and self.states[name].grad is not None:
            own = own.view_as(own)
            own.register_hook(lambda gradient: (gradient + self.states.pop(name).grad).to(gradient.dtype))
        else:
            self.states.pop(name, None)
        return own

    def joined(self, name: Hashable, own: Tensor, reach: int | None = None) -> Tensor:
        """`own` `[tokens, ...]`, after the trunk's if the pass lacks those. Only its last `reach` are ever read."""
        if self.given:
            return torch.cat([self.states[name].to(own.dtype), own])
        start = max(self.length - (reach or self.length), 0)
        earlier, read, later = own.tensor_split([start, self.length])
        return torch.cat([earlier, self.computed(name, read), later])
