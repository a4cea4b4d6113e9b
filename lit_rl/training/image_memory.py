"""What images add to a run's memory, besides their tokens: the vision part's passes, and the features that are kept.

The processor is run once, on a blank image of the largest size in the data. Its pixels say how many patches there are.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from lit_rl.models.network import Network, layer_stacks
from lit_rl.models.towers import tower_parts
from lit_rl.text.pictures import Picture
from lit_rl.training.anatomy import Stack


class Tower(Stack):
    """A network's vision part, with what it makes of the largest image."""

    def __init__(self, network: Network, width: int, height: int) -> None:
        assert network.processing is not None
        config = getattr(network.core.config, "vision_config", network.core.config)
        parts = nn.ModuleList(part for part in tower_parts(network.core).values() if isinstance(part, nn.Module))
        layers: list[nn.Module] = [layer for stack in layer_stacks(parts) for layer in stack]
        found = [part for part in parts.modules() if isinstance(part, nn.Conv2d | nn.Conv3d | nn.Linear)]
        # The layer that embeds a patch is a convolution, or else the first.
        patch = next((part for part in found if not isinstance(part, nn.Linear)), found[0]).weight.shape
        super().__init__(config, layers or [parts], patch[0])
        self.heads = self.setting("num_heads", self.heads)
        blank = Picture.read(np.zeros((height, width), np.uint8), max_pixels=width * height)
        inputs = [x for x in network.processing.inputs(blank).values() if hasattr(x, "nbytes")]
        pixels = max(inputs, key=lambda x: x.nbytes)
        self.input_bytes: int = sum(x.nbytes for x in inputs)
        self.patches: int = pixels.numel() // math.prod(patch[1:])
        self.tile = self.patches // math.prod(pixels.shape[:-3])  # the patches that attend to each other
        self.keeps_states = hasattr(network.core.config, "vision_feature_layer")  # to choose among
        self.depth = 1 + len(getattr(config, "deepstack_visual_indexes", None) or ())  # features for each token

    def encoding(self, element: int) -> float:
        """The bytes of a pass without gradient. Some models copy the pixels, and some keep every layer's states."""
        states = self.keeps_states * len(self.layers) * self.width * element
        return 2 * self.input_bytes + self.patches * (self.passing(element, self.tile) + states)


@dataclass(frozen=True)
class Images:
    """A run's images at their largest.

    Args:
        towers: That of the model that trains, and that of any teacher.
        tokens: The most tokens of images in a row.
        largest: The tokens, width and height of one image.
        rows: How many rows of the data have their images' features kept at once.
        width: That of the language model.
    """

    towers: tuple[Tower, ...]
    tokens: int
    largest: Sequence[int]
    rows: int
    width: int
    trains: bool

    def encoding(self, element: int) -> float:
        """Images are encoded one at a time."""
        return max(tower.encoding(element) for tower in self.towers)

    def features(self, element: int) -> float:
        """They are kept on the host while their batch is under way."""
        return self.rows * self.tokens * self.width * element * sum(tower.depth for tower in self.towers)

    def saved(self, tokens: int, element: int, accelerator: bool, checkpointing: bool) -> float:
        """What a vision part that trains keeps for the backward pass, of images with so many tokens in all."""
        if not self.trains:
            return 0
        tower = self.towers[0]
        images, layers = tokens / max(self.largest[0], 1), tower.saved(element, tower.tile, accelerator)
        if checkpointing:  # The backward pass repeats one layer, for one image.
            kept = images * (tower.input_bytes + tower.patches * (len(layers) + 2) * tower.width * 4)
            return kept + tower.patches * (max(layers) + tower.passing(element, tower.tile))
        kept = tower.input_bytes + tower.patches * (sum(layers) + 2 * tower.width * 4) + sum(tower.copies(element))
        return images * kept + tower.patches * tower.passing(element, tower.tile) / 2
