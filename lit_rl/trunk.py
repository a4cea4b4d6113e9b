"""Holds a long beginning from one pass to the next, where the rows that share it need three passes or more.

The first pass computes the trunk with its own rows, and keeps what later tokens read of it: each layer's keys and
values, or its recurrent state. The passes in between take those as given, and their gradients add up on them. The last
pass computes the trunk again, and sends those gradients back through it along with its own. So the trunk is computed
twice, or once where there is no gradient, and each micro-batch is still one forward and one backward pass.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from lit_rl.errors import require

States = dict[Hashable, Tensor]
OUT_OF_ORDER = (
    "Several micro-batches share a long prompt, whose gradient is completed by the last of them. Keep the order of "
    "`micro_batches`, and make each one's forward and backward pass through the policy before the next one's."
)


@dataclass(eq=False)
class Trunk:
    """The `ids` that several micro-batches begin with, and what each reader holds of them.

    `owed` names the states whose gradients the last pass has taken over, until its backward pass sends them on.
    """

    ids: Tensor
    held: dict[Hashable, States] = field(default_factory=dict)
    owed: set[Hashable] = field(default_factory=set)

    def check_settled(self) -> None:
        waiting = any(state.grad is not None for states in self.held.values() for state in states.values())
        require(not (waiting or self.owed), OUT_OF_ORDER)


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
            return Carrier(self.trunk, states, given=bool(states), settles=False)
        states = held.get(reader, {}) if trains else held.pop(reader, {})
        return Carrier(self.trunk, states, given=not trains, settles=trains) if states else None


@dataclass
class Carrier:
    """One pass's access to a trunk. If its states are `given`, the pass leaves its tokens out."""

    trunk: Trunk
    states: States
    given: bool
    settles: bool

    @property
    def length(self) -> int:
        return len(self.trunk.ids)

    def computed(self, name: Hashable, own: Tensor) -> Tensor:
        """Show it a state of the trunk that this pass has computed, and go on with the result."""
        if not self.settles:
            if name not in self.states:  # A layer may be recomputed.
                # In fp32, so that the gradients of many passes add up without loss.
                self.states[name] = own.detach().to(torch.float32, copy=True).requires_grad_(own.requires_grad)
        elif (held := self.states.pop(name, None)) is not None and held.requires_grad:
            held.register_hook(lambda _: require(False, OUT_OF_ORDER))  # A gradient that came later would be lost.
            if held.grad is not None:
                own = own.view_as(own)
                own.register_hook(partial(_settle, self.trunk.owed, name, held.grad))
                self.trunk.owed.add(name)
        return own

    def joined(self, name: Hashable, own: Tensor, reach: int | None = None) -> Tensor:
        """`own` `[tokens, ...]`, after the trunk's if the pass lacks those. Only its last `reach` are ever read."""
        if self.given:
            return torch.cat([self.states[name].to(own.dtype), own])
        start = max(self.length - (reach or self.length), 0)
        earlier, read, later = own.tensor_split([start, self.length])
        return torch.cat([earlier, self.computed(name, read), later])


def _settle(owed: set[Hashable], name: Hashable, earlier: Tensor, gradient: Tensor) -> Tensor:
    owed.discard(name)
    return (gradient + earlier).to(gradient.dtype)
