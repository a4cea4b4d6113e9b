"""Log-probs, entropy and exact KL from hidden states, without ever holding all the logits.

The logits are computed for a tile of positions at a time. The result is that of the plain formula:

    log_p = log_softmax(head(hidden) / temperature)
    log_probs, entropy, kl = log_p[actions], -(p * log_p).sum(-1), (p * (log_p - log_ref)).sum(-1)

Logits are fp32 in every precision: only the factors of their product are narrow.

The backward pass computes each tile again, unless the loss was given beforehand. Then a tile becomes its gradient
while it is at hand, which saves one product in four.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_rl.models import kernels

# Logits held at once. An accelerator wants fewer and larger kernels.
CPU_TILE, ACCELERATOR_TILE = 3 * 2**22, 2**26
BANNED_LOGIT = -1e9  # Its probability is 0, and unlike -inf it leaves p · log p defined.

# The gradients of a head's parameters, added up over the tiles. A parameter that needs none has None.
Totals = Sequence[Tensor | None]
# Given the gradient of a tile's logits, adds to the totals and returns the gradient of its hidden states.
Backward = Callable[[Tensor], Tensor]


class LinearHead:
    """Logits that are `hidden @ weight.T + bias`."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight, self.bias = weight, bias
        self.parameters = [weight] if bias is None else [weight, bias]
        self.size = len(weight)

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = kernels.fp32_product(hidden, self.weight)
        return logits if self.bias is None else logits.add_(self.bias)

    def cast(self, dtype: torch.dtype) -> "LinearHead":
        """Autocast would cast the weight again for every tile."""
        return LinearHead(self.weight.to(dtype), self.bias)

    def differentiate(self, hidden: Tensor, totals: Totals) -> tuple[Tensor, Backward]:
        def backward(gradient: Tensor) -> Tensor:
            if self.bias is not None and (d_bias := totals[1]) is not None:
                d_bias += gradient.sum(0)
            gradient, inputs, d_weight = gradient.to(self.weight.dtype), hidden.to(self.weight.dtype), totals[0]
            if d_weight is not None and d_weight.dtype == gradient.dtype and not kernels.MKL_IS_SLOW:
                d_weight.addmm_(gradient.T, inputs)
            elif d_weight is not None:
                d_weight += kernels.product(gradient.T, inputs.T)
            return kernels.product(gradient, self.weight.T)

        return self(hidden), backward


class OpaqueHead:
    """Any other function from hidden states to logits: scaled, capped, quantised or adapted."""

    def __init__(self, function: Callable[[Tensor], Tensor], parameters: Sequence[Tensor], size: int) -> None:
        self.function, self.parameters, self.size = function, list(parameters), size

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.function(hidden).float().clamp(min=-1e30)  # -inf would make p · log p undefined

    def cast(self, dtype: torch.dtype) -> "OpaqueHead":
        return self

    def differentiate(self, hidden: Tensor, totals: Totals) -> tuple[Tensor, Backward]:
        trained = [(p, total) for p, total in zip(self.parameters, totals, strict=True) if total is not None]
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            logits = self(hidden)

        def backward(gradient: Tensor) -> Tensor:
            inputs = [hidden, *(parameter for parameter, _ in trained)]
            first, *rest = torch.autograd.grad(logits, inputs, gradient, materialize_grads=True)
            for (_, total), part in zip(trained, rest, strict=True):
                total += part
            return first

        return logits.detach(), backward


Head = LinearHead | OpaqueHead


class TokenStats(NamedTuple):
    """What the output head says about each action."""

    log_probs: Tensor
    entropy: Tensor
    kl: Tensor


Loss = Callable[[TokenStats], Tensor]
Slopes = Sequence[Tensor | None]  # the loss's gradient for each of the three stats, or None for one that it ignores


def token_stats(
    head: Head,
    hidden: Tensor,
    actions: Tensor,
    temperature: float = 1.0,
    reference: tuple[Head, Tensor] | None = None,
    entropy: bool = False,
    loss: Loss | None = None,
    banned: Tensor | None = None,
) -> TokenStats:
    """The statistics of `actions` `[M]`, from `hidden` `[M, d]`. Each result is `[M]`, with gradient.

    `reference` is another model's head and hidden states. Without it the KL is 0, as is the entropy
    unless it is asked for. Both models give no probability to the `banned` tokens, unless one of them is the action, as
    a server's may be.

    `loss` is what the caller will make of the stats, if that is a sum of one term per token. It is called once per
    tile. It only saves time: if the gradient that comes back is no multiple of its own, the tiles are computed again.
    """
    device = hidden.device.type
    narrow = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    # In fp16 a gradient would underflow, since the scaler's factor comes only with the backward pass.
    early = torch.is_grad_enabled() and narrow != torch.float16
    tiles = _Tiles(head, actions, temperature, reference, entropy, narrow, banned)
    return TokenStats(*_TiledStats.apply(tiles, loss if early else None, hidden, *head.parameters))


class _Tiles(NamedTuple):
    head: Head
    actions: Tensor
    temperature: float
    reference: tuple[Head, Tensor] | None
    wants_entropy: bool
    narrow: torch.dtype | None  # autocast's type, if it is on
    banned: Tensor | None

    def run(
        self, hidden: Tensor, slopes_at: Callable[[Tensor, slice], Slopes] | None = None, needed: Sequence[bool] = ()
    ) -> tuple[Tensor, Totals]:
        """The stats `[3, M]` and, given each tile's slopes, the gradients of `hidden` and the `needed` parameters."""
        stats = hidden.new_zeros(3, len(hidden), dtype=torch.float32)
        d_hidden, totals = torch.empty_like(hidden), []
        if slopes_at:
            totals = [torch.zeros_like(p) if n else None for p, n in zip(self.head.parameters, needed, strict=True)]
        ready = self._cast()
        with torch.autocast(hidden.device.type, self.narrow, enabled=bool(self.narrow), cache_enabled=False):
            for rows in self._slices(hidden, any(needed)):
                if slopes_at:
                    logits, backward = ready.head.differentiate(hidden[rows], totals)
                    gradient = ready._measure(logits, rows, stats)(slopes_at(stats, rows))
                    d_hidden[rows] = backward(gradient)
                    del logits, gradient, backward  # Or two tiles would be held at once.
                else:
                    ready._measure(ready.head(hidden[rows]), rows, stats)
        return stats, [d_hidden, *totals]

    def _cast(self) -> "_Tiles":
        if self.narrow is None:
            return self
        reference = self.reference and (self.reference[0].cast(self.narrow), self.reference[1])
        return self._replace(head=self.head.cast(self.narrow), reference=reference)

    def _slices(self, hidden: Tensor, trains_head: bool) -> list[slice]:
        size, width = hidden.shape
        # Each tile adds to the whole gradient of the head. At a quarter of its size, a tile is worth that.
        height = max((CPU_TILE if hidden.is_cpu else ACCELERATOR_TILE) // self.head.size, width // 4 * trains_head, 1)
        count = max(-(-size // height), 1)  # Their heights are equal, so that no tile is a sliver.
        return [slice(*ends) for ends in pairwise(size * i // count for i in range(count + 1))]

    def _log_softmax(self, logits: Tensor, actions: Tensor) -> Tensor:
        if self.banned is not None:
            logits[:, self.banned] = logits[:, self.banned].masked_fill(self.banned != actions, BANNED_LOGIT)
        return (logits if self.temperature == 1 else logits.div_(self.temperature)).log_softmax(1)

    def _measure(self, logits: Tensor, rows: slice, stats: Tensor) -> Callable[[Slopes], Tensor]:
        """Write one tile's stats. Returns a function that turns `logits` into their gradient, in place."""
        actions = self.actions[rows, None]
        log_p = self._log_softmax(logits, actions)
        chosen, entropy, kl = stats[:, rows, None]
        chosen.copy_(log_p.gather(1, actions))
        probabilities = cache(lambda: torch.exp(log_p, out=logits))
        if self.wants_entropy:
            entropy.copy_(-(probabilities() * log_p).sum(1, keepdim=True))
        if self.reference:
            ref_head, ref_hidden = self.reference
            log_ratio = self._log_softmax(ref_head(ref_hidden[rows])[:, : self.head.size], actions)
            torch.sub(log_p, log_ratio, out=log_ratio)
            kl.copy_((probabilities() * log_ratio).sum(1, keepdim=True).clamp(min=0))

        def gradient(slopes: Slopes) -> Tensor:
            """onehot − p for the log-prob, −p (log p + H) for entropy, p (log p − log ref − KL) for KL."""
            d_chosen, d_entropy, d_kl = (None if x is None else x[rows, None] / self.temperature for x in slopes)
            d_chosen = torch.zeros_like(chosen) if d_chosen is None else d_chosen
            p, factor = probabilities(), -d_chosen
            if d_entropy is not None and self.wants_entropy:
                factor = log_p.add_(entropy).mul_(-d_entropy).add_(factor)
            if d_kl is not None and self.reference:
                factor = torch.addcmul(factor, log_ratio.sub_(kl), d_kl, out=log_ratio)
            return p.mul_(factor).scatter_add_(1, actions, d_chosen)

        return gradient


class _TiledStats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: _Tiles, loss: Loss | None, hidden: Tensor, *parameters: Tensor) -> Any:
        ctx.tiles, ctx.early = tiles, None
        ctx.save_for_backward(hidden)
        ctx.set_materialize_grads(False)
        if loss is None:
            return tuple(stat.clone() for stat in tiles.run(hidden)[0])

        used = hidden.new_zeros(3, len(hidden), dtype=torch.float32)

        def slopes_at(stats: Tensor, rows: slice) -> Slopes:
            so_far = [stat.clone().requires_grad_() for stat in stats]
            with torch.enable_grad():
                slopes = torch.autograd.grad(loss(TokenStats(*so_far)), so_far, allow_unused=True)
            used[:, rows] = _stacked(slopes, used)[:, rows]
            return slopes

        stats, gradients = tiles.run(hidden, slopes_at, ctx.needs_input_grad[3:])
        ctx.early = used, gradients
        return tuple(stat.clone() for stat in stats)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *slopes: Tensor | None) -> Any:
        early, ctx.early = ctx.early, None  # Autograd keeps the gradients without a copy if nothing else holds them.
        if early and (scale := _multiple(_stacked(slopes, early[0]), early[0])) is not None:
            return None, None, *(x if x is None or scale == 1 else x.mul_(scale) for x in early[1])
        del early
        return None, None, *ctx.tiles.run(*ctx.saved_tensors, lambda *_: slopes, ctx.needs_input_grad[3:])[1]


def _stacked(slopes: Slopes, like: Tensor) -> Tensor:
    return torch.stack([torch.zeros_like(like[0]) if slope is None else slope for slope in slopes])


def _multiple(x: Tensor, of: Tensor) -> float | None:
    """The number that turns `of` into `x`, within rounding, if there is one."""
    scale = ((x * of).sum() / (of * of).sum()).nan_to_num(nan=1.0)
    return float(scale) if (x - scale * of).norm() <= 1e-6 * x.norm() else None
