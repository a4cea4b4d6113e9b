"""Log-probs, entropy and exact KL from hidden states, without ever holding all the logits.

The logits are computed one tile at a time, small enough to stay in cache, and again in the backward pass.
The result is that of the plain formula:

    log_p = log_softmax(head(hidden) / temperature)
    log_probs, entropy, kl = log_p[actions], -(p * log_p).sum(-1), (p * (log_p - log_ref)).sum(-1)
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_rl.models.kernels import product

# Logits held at once. A CPU wants a tile that fits its cache; an accelerator wants few, large kernels.
CPU_TILE, ACCELERATOR_TILE = 2**20, 2**26
TILE_ROWS = 1024


def _slices(total: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


class LinearHead:
    """Logits that are `hidden @ weight.T + bias`, so that any part of the vocabulary can be computed."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight, self.bias = weight, bias
        self.parameters = [weight] if bias is None else [weight, bias]
        self.size = len(weight)

    def __call__(self, hidden: Tensor, columns: slice = slice(None)) -> Tensor:
        logits = product(hidden.to(self.weight.dtype), self.weight[columns]).float()
        return logits if self.bias is None else logits.add_(self.bias[columns])

    def backward(
        self, hidden: Tensor, columns: slice, slope: Callable[[Tensor], Tensor], totals: list[Tensor | None]
    ) -> Tensor:
        """Add one tile's gradients to the parameters' `totals`, and return the gradient of `hidden`."""
        gradient = slope(self(hidden, columns)).to(self.weight.dtype)
        if totals[0] is not None:
            totals[0][columns] += product(gradient.T, hidden.to(gradient.dtype).T)
        if self.bias is not None and totals[1] is not None:
            totals[1][columns] += gradient.sum(0)
        return product(gradient, self.weight[columns].T)


class OpaqueHead:
    """Any other function from hidden states to logits: scaled, capped, quantised or adapted."""

    def __init__(self, function: Callable[[Tensor], Tensor], parameters: Sequence[Tensor], size: int) -> None:
        self.function, self.parameters, self.size = function, list(parameters), size

    def __call__(self, hidden: Tensor, columns: slice = slice(None)) -> Tensor:
        return self.function(hidden).float().clamp(min=-1e30)  # -inf would make p · log p undefined

    def backward(
        self, hidden: Tensor, columns: slice, slope: Callable[[Tensor], Tensor], totals: list[Tensor | None]
    ) -> Tensor:
        trained = [(p, total) for p, total in zip(self.parameters, totals, strict=True) if total is not None]
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            logits = self(hidden)
        inputs = [hidden, *(parameter for parameter, _ in trained)]
        first, *rest = torch.autograd.grad(logits, inputs, slope(logits.detach().clone()), materialize_grads=True)
        for (_, total), gradient in zip(trained, rest, strict=True):
            total += gradient
        return first


Head = LinearHead | OpaqueHead


class TokenScores(NamedTuple):
    log_probs: Tensor
    entropy: Tensor
    kl: Tensor


def score_tokens(
    head: Head,
    hidden: Tensor,
    actions: Tensor,
    temperature: float = 1.0,
    reference: tuple[Head, Tensor] | None = None,
    entropy: bool = False,
) -> TokenScores:
    """Score `actions` `[M]` from `hidden` `[M, d]`. Each result is `[M]`, with gradient.

    `reference` is another model's head and hidden states. Without it the KL is 0, as is the entropy
    unless it is asked for.
    """
    results = _TiledScores.apply(head, actions, temperature, reference, entropy, hidden, *head.parameters)
    return TokenScores(*results)


def _tiles(head: Head, reference: Any, hidden: Tensor) -> tuple[list[slice], list[slice]]:
    if isinstance(head, OpaqueHead) or (reference and isinstance(reference[0], OpaqueHead)):
        return _slices(len(hidden), max(ACCELERATOR_TILE // 4 // head.size, 1)), [slice(0, head.size)]
    budget = CPU_TILE if hidden.is_cpu else ACCELERATOR_TILE
    height = -(-len(hidden) // -(-len(hidden) // TILE_ROWS))  # equal heights, so that no tile is a sliver
    return _slices(len(hidden), height), _slices(head.size, max(budget // height, 1))


def _locate(actions: Tensor, columns: slice) -> tuple[Tensor, Tensor]:
    """Each action's column within a tile, `[m, 1]`, and whether it is in the tile at all."""
    local = actions[:, None] - columns.start
    index = local.clamp(0, columns.stop - columns.start - 1)
    return index, index == local


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits.div_(temperature)


class _TiledScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        head: Head,
        actions: Tensor,
        temperature: float,
        reference: tuple[Head, Tensor] | None,
        wants_entropy: bool,
        hidden: Tensor,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        chosen, norm, ref_norm, entropy, kl = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(5))
        row_slices, column_slices = _tiles(head, reference, hidden)
        for rows in row_slices:
            # Per tile: the log of its probability mass in each model, and two means under its own softmax.
            norms, ref_norms, mean_logits, mean_gaps = chosen.new_zeros(4, len(column_slices), rows.stop - rows.start)
            for i, columns in enumerate(column_slices):
                logits = _tempered(head(hidden[rows], columns), temperature)
                index, inside = _locate(actions[rows], columns)
                chosen[rows] += torch.where(inside, logits.gather(1, index), 0)[:, 0]
                top = logits.amax(1)
                weights = logits.sub_(top[:, None]).exp()
                mass = weights.sum(1)
                norms[i] = top + mass.log()
                if reference:
                    ref_logits = _tempered(reference[0](reference[1][rows], columns), temperature)
                    ref_top = ref_logits.amax(1)
                    ref_norms[i] = ref_top + ref_logits.sub_(ref_top[:, None]).exp().sum(1).log()
                    mean_gaps[i] = top - ref_top - ref_logits.sub_(logits).mul_(weights).sum(1) / mass
                if wants_entropy:
                    mean_logits[i] = top + logits.mul_(weights).sum(1) / mass
            norm[rows], shares = norms.logsumexp(0), norms.softmax(0)
            if wants_entropy:
                entropy[rows] = (shares * (norm[rows] - mean_logits)).sum(0)
            if reference:
                ref_norm[rows] = ref_norms.logsumexp(0)
                kl[rows] = ((shares * mean_gaps).sum(0) - (norm[rows] - ref_norm[rows])).clamp(min=0)

        device = hidden.device.type
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.inputs = head, temperature, reference, wants_entropy
        ctx.save_for_backward(hidden, actions, norm, ref_norm, entropy, kl)
        ctx.set_materialize_grads(False)
        return chosen - norm, entropy, kl

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_chosen: Tensor | None, d_entropy: Tensor | None, d_kl: Tensor | None) -> Any:
        head, temperature, reference, wants_entropy = ctx.inputs
        hidden, actions, norm, ref_norm, entropy, kl = ctx.saved_tensors
        d_chosen = torch.zeros_like(norm) if d_chosen is None else d_chosen

        def slope(logits: Tensor) -> Tensor:
            """onehot − p for the log-prob, −p (log p + H) for entropy, p (log p − log ref − KL) for KL."""
            log_p = _tempered(logits, temperature).sub_(norm[rows, None])
            factor = -d_chosen[rows, None]
            if d_entropy is not None and wants_entropy:
                factor = (log_p + entropy[rows, None]).mul_(-d_entropy[rows, None]).add_(factor)
            if d_kl is not None and reference:
                ref_logits = _tempered(reference[0](reference[1][rows], columns), temperature)
                excess = ref_logits.sub_((ref_norm - kl)[rows, None]).sub_(log_p)
                factor = excess.mul_(-d_kl[rows, None]).add_(factor)
            index, inside = _locate(actions[rows], columns)
            gradient = log_p.exp_().mul_(factor).scatter_add_(1, index, d_chosen[rows, None] * inside)
            return _tempered(gradient, temperature)

        needed = zip(head.parameters, ctx.needs_input_grad[6:], strict=True)
        totals = [torch.zeros_like(parameter) if need else None for parameter, need in needed]
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        row_slices, column_slices = _tiles(head, reference, hidden)
        with torch.autocast(*ctx.autocast):
            for rows in row_slices:
                for columns in column_slices:
                    d_hidden[rows] += head.backward(hidden[rows], columns, slope, totals)
        return None, None, None, None, None, d_hidden.to(hidden.dtype), *totals
