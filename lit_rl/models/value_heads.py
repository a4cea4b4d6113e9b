"""Heads that estimate returns from the policy's hidden states."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_rl.models.head import LinearHead

QKind = Literal["factored", "mlp"]


class _Normalise(nn.Module):
    """Hidden states differ a hundredfold in size between models, and one learning rate should suit all."""

    def forward(self, hidden: Tensor) -> Tensor:
        return F.layer_norm(hidden.float(), hidden.shape[-1:])


class ValueHead(nn.Sequential):
    """`[..., d]` → `[...]`. It starts at 0 everywhere, and has a hidden layer if `inner` is given."""

    def __init__(self, width: int, inner: int | None = None) -> None:
        last = nn.Linear(inner or width, 1)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        super().__init__(_Normalise(), *([nn.Linear(width, inner), nn.ReLU()] if inner else []), last)

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden).squeeze(-1).float()


class QHead(nn.Module):
    """Q(state, token) as the product of a state vector and a token vector.

    The usual `mlp` head, d → 2d → vocabulary, learns a vector for each token. The `factored` one projects
    the token's embedding, so it is far smaller, and what it learns of one token carries over to its like.
    """

    RANK = 64

    def __init__(self, kind: QKind, width: int, embeddings: torch.Size) -> None:
        super().__init__()
        self.factored = kind == "factored"
        self.state = nn.Sequential(_Normalise(), nn.Linear(width, 2 * width), nn.ReLU())
        if self.factored:
            last = nn.Linear(2 * width, self.RANK)
            nn.init.zeros_(last.weight)
            nn.init.zeros_(last.bias)
            self.state.append(last)
            self.token = nn.Linear(embeddings[1], self.RANK - 1, bias=False)
        else:
            self.token = nn.Linear(2 * width, embeddings[0])

    def tokens(self, embeddings: Tensor, ids: Tensor | slice = slice(None)) -> LinearHead:
        """The map from `state` vectors to the Q values of these tokens."""
        if not self.factored:
            return LinearHead(self.token.weight[ids], self.token.bias[ids])
        rows = embeddings.detach()[ids].float()
        vectors = self.token(rows) / rows.norm(dim=1, keepdim=True).clamp(min=1e-6)
        # The constant coordinate carries what the state is worth whichever token follows.
        return LinearHead(F.pad(vectors.float(), (0, 1), value=1.0))

    def taken(self, state: Tensor, embeddings: Tensor, actions: Tensor) -> Tensor:
        """`[M]`: the Q value of each action, without touching the rest of the vocabulary."""
        head = self.tokens(embeddings, actions)
        return (state * head.weight).sum(1) + (0 if head.bias is None else head.bias)
