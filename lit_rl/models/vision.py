"""The model's door: where the ids of pictures become its image token, with features, positions and token types.

The model's own forward pass does the merging. `Shown` gives it features that were made beforehand, and `with_pixels`
is the plain way that this is tried against.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_rl.errors import require
from lit_rl.models.encoding import Inputs, encoded, features_of, on_device, processed
from lit_rl.models.network import Network
from lit_rl.types import FIRST_PICTURE_ID

_CUT = "The tokens of an image are not whole, so something has cut into it. Cut before or after an image."


@dataclass(frozen=True)
class Shown:
    """Rows of tokens, `[n, L]` on the host, with all that a pass needs to know of their pictures.

    It is made from whole rows. Any of their tokens can then be picked by index, for a pass that takes only those.

    Args:
        ordinals: Which of its picture's tokens each is.
        offsets: `[n, L, axes]`: what M-RoPE adds to each position. Without M-RoPE there are no axes.
        shifts: What M-RoPE adds to the position of a text token that follows.
        ahead: How many later tokens are in the same run of a picture's tokens.
    """

    network: Network
    ids: Tensor
    ordinals: Tensor
    offsets: Tensor
    shifts: Tensor
    ahead: Tensor
    types: dict[str, Tensor]

    @classmethod
    def of(cls, network: Network, ids: Tensor, mask: Tensor) -> "Shown":
        """For rows that have a picture. Padding may hold any id."""
        ids = ids.masked_fill(~mask, 0).cpu()
        own = ids >= FIRST_PICTURE_ID
        values, rows = ids[own], own.nonzero()[:, 0]
        ends = F.pad((values.diff() != 0) | (rows.diff() != 0), (0, 1), value=True).nonzero()[:, 0]
        known = {picture: encoded(network, picture) for picture in dict.fromkeys(values[ends].tolist())}
        pictures = []  # one for each time that a picture stands in a row
        for picture, size in zip(values[ends].tolist(), ends.diff(prepend=ends.new_tensor([-1])).tolist(), strict=True):
            times, rest = divmod(size, len(known[picture].steps))
            require(not rest, _CUT)
            pictures += [known[picture]] * times

        def spread(parts: list[Tensor]) -> Tensor:
            return parts[0].new_zeros(*ids.shape, *parts[0].shape[1:]).index_put((own,), torch.cat(parts))

        steps, places = spread([p.steps for p in pictures]), torch.arange(ids.shape[1])
        shifts = steps.cumsum(1)
        next_text = torch.where(own, ids.shape[1], places).flip(1).cummin(1).values.flip(1)
        return cls(
            network,
            ids,
            ordinals=spread([torch.arange(len(p.steps)) for p in pictures]),
            offsets=spread([p.offsets for p in pictures]) + (shifts - steps)[..., None],
            shifts=shifts,
            ahead=(next_text - places - 1).clamp(min=0),
            types={name: spread([p.types[name] for p in pictures]) for name in pictures[0].types},
        )

    def __getitem__(self, index: Any) -> "Shown":
        tensors: Inputs = {name: x[index] for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **tensors, types={name: x[index] for name, x in self.types.items()})

    @property
    def both_ways(self) -> set[bool]:
        assert self.network.sight is not None
        return self.network.sight.both_ways

    def runs(self) -> list[tuple[int, int, int]]:
        """The row, start and end of each unbroken run of picture tokens."""
        own = self.ids >= FIRST_PICTURE_ID
        rows, starts = (own & ~F.pad(own, (1, -1))).nonzero(as_tuple=True)
        return list(zip(rows.tolist(), starts.tolist(), (starts + self.ahead[rows, starts] + 1).tolist(), strict=True))

    def inputs(self, positions: Tensor | None = None, own_masks: bool = True) -> Inputs:
        """What replaces or joins the model's inputs for text at these `positions`, by default those of whole rows.

        Args:
            own_masks: False where the caller lets a picture's tokens see each other, and the model must not.
        """
        network, own = self.network, self.ids >= FIRST_PICTURE_ID
        inputs: Inputs = {"input_ids": self.ids.masked_fill(own, network.core.config.image_token_id)}
        if own.any() and (own_masks or not self.both_ways):
            inputs |= self.types
        inputs = on_device(network, inputs)
        if self.offsets.shape[2]:
            positions = torch.arange(own.shape[1], device=network.device) if positions is None else positions
            inputs["position_ids"] = positions + self.offsets.permute(2, 0, 1).to(network.device)
        if own.any():
            inputs["mm_encoder_outputs"] = {"image": self._features()}
        return inputs

    def _features(self) -> Any:
        """One row for each image token, in the form of the vision part's own output."""
        network, token = self.network, self.network.core.config.image_token_id
        wanted = (self.ids >= FIRST_PICTURE_ID) | (self.ids == token)
        distinct, which = self.ids[wanted].unique(return_inverse=True)
        found = [features_of(network, picture) for picture in distinct.tolist() if picture != token]
        tables = [features.values.to(network.device) for features in found]
        if len(found) < len(distinct):  # The model would take the token for a picture's, so it gets its own embedding.
            table = network.core.get_input_embeddings()
            plain = table(torch.tensor([[token * (token < len(table.weight))]], device=network.device))
            tables.insert(0, F.pad(plain, (0, 0, 0, 0, 0, len(tables[0]) - 1)))
        starts = torch.tensor([0, *(table.shape[1] for table in tables)]).cumsum(0)
        rows = torch.cat(tables, 1).index_select(1, (starts[which] + self.ordinals[wanted]).to(network.device))
        first, *deeper = ([layer] if found[0].listed else layer[None] for layer in rows)
        return found[0].kind(pooler_output=first, **{"deepstack_features": deeper} if deeper else {})


def with_pixels(network: Network, ids: Tensor) -> Inputs:
    """What the processor would have made of the one row `ids` `[L]`, but for its attention mask."""
    ids, token = ids.cpu(), network.core.config.image_token_id
    own = ids >= FIRST_PICTURE_ID
    places, pictures, types, done = own.nonzero()[:, 0], [], dict[str, Tensor](), 0
    require(
        not len(places) or token not in ids,
        "A row has an image, and also the model's image token as a part of its text. Remove that token.",
    )
    while done < len(places):
        pictures.append(int(ids[places[done]]))
        alone, alone_types, _ = processed(network, pictures[-1])
        theirs = (alone == token).nonzero()[:, 0]
        require(ids[places[done : done + len(theirs)]].tolist() == pictures[-1:] * len(theirs), _CUT)
        for name, values in alone_types.items():  # Some families give the markers around a picture its type.
            marked = values.nonzero()[:, 0]
            types.setdefault(name, torch.zeros_like(ids))[marked + places[done] - theirs[0]] = values[marked]
        done += len(theirs)
    rows = {name: x[None] for name, x in (types | {"input_ids": ids.masked_fill(own, token)}).items()}
    return on_device(network, rows | (processed(network, *pictures)[2] if pictures else {}))
