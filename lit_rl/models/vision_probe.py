"""Finds out which fast paths are safe with pictures, by comparing each with the model's own pass over pixels."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl.errors import UsageError, require
from lit_rl.models.encoding import Inputs, processed
from lit_rl.models.network import Network
from lit_rl.models.towers import placeholders
from lit_rl.models.trials import exact_arithmetic, fault
from lit_rl.models.vision import Shown, with_pixels
from lit_rl.text.pictures import Picture
from lit_rl.types import Sequences, padded

FEATURES = "encoding each image once"


@cache
def _trial_picture() -> Picture:
    """Wide, so that its height and its width count differently, and so that it is cut into few tiles."""
    return Picture.read(np.random.default_rng(0).integers(256, size=(64, 256, 3), dtype=np.uint8))


def check_reads_pictures(policy: Network, reference: Network | None, width: int, height: int) -> None:
    """Refuse what a processor alone shows, such as a teacher that counts tokens differently. No pass is made.

    Two processors may differ only in how many pixels they allow, which shows at the size of the data's largest picture.
    """
    for network in filter(None, (policy, reference)):
        processed(network, _trial_picture().id)
    if reference and reference.reads_like:
        largest = Picture.read(np.zeros((height, width), np.uint8), max_pixels=width * height)
        processed(reference, largest.id)


def picture_rows(network: Network) -> Sequences:
    """Two rows whose prompt has a picture twice, and a short row of text."""
    picture, config = _trial_picture().id, network.core.config
    ids = processed(network, picture)[0]
    shown, size = ids.masked_fill(ids == config.image_token_id, picture).tolist(), network.text_config.vocab_size
    drawn = torch.randint(size, (256,), generator=torch.Generator().manual_seed(0)).tolist()
    text = [token for token in drawn if token not in (*ids.tolist(), *placeholders(config))]
    prompt = [text[0], *shown, text[1], *shown, text[2]]
    prompt_ids, prompt_mask = padded([prompt, prompt, text[3:5]], "left")
    ids, mask = padded([text[5:8], text[8:11], text[11:14]])
    return Sequences(prompt_ids=prompt_ids, prompt_mask=prompt_mask, completion_ids=ids, mask=mask).to(network.device)


def takes_features(network: Network) -> bool:
    """Whether features that were made beforehand give the model's own numbers. It is tried once."""
    rows = None if network.sight and FEATURES in network.sight.verdicts else picture_rows(network)
    assert network.sight is not None
    if rows is not None:
        if cause := _features_fault(network, torch.cat([rows.prompt_ids[:1], rows.completion_ids[:1]], 1)):
            network.report_lost(FEATURES, cause)
        network.sight.verdicts[FEATURES] = not cause
    return network.sight.verdicts[FEATURES]


def tried_early(network: Network) -> bool:
    """Make the trial before any picture comes, for a run that could not make it then. Returns whether it was made.

    What keeps a model from seeing is no fault in a run on text, and is raised again if a picture does come.
    """
    with suppress(UsageError):
        takes_features(network)
        return True
    return False


def passes_with_pictures(
    network: Network, path: str, fast: Callable[[Sequences], Tensor], plain: Callable[[Sequences], Tensor]
) -> bool:
    """Whether `fast` gives the states of `plain` on rows with pictures. Each `path` is tried once."""
    assert network.sight is not None
    if not takes_features(network):
        network.sight.verdicts[path] = False
    if path not in network.sight.verdicts:
        rows = picture_rows(network)
        if cause := fault(network, lambda: fast(rows), lambda: plain(rows)):
            network.report_lost(f"{path} for rows with images", cause)
        network.sight.verdicts[path] = not cause
    return network.sight.verdicts[path]


def over_whole_rows(network: Network, run: Callable[..., Tensor], inputs: Inputs) -> Tensor:
    """`run(**inputs)`, for rows with pictures that are padded on the right with ordinary tokens."""
    ids = inputs["input_ids"]
    if takes_features(network):
        return run(**inputs | Shown.of(network, ids, torch.ones_like(ids, dtype=torch.bool)).inputs())
    require(
        not network.sharded,
        f"A {type(network.core).__name__} must read rows with images one by one, which a sharded model cannot do. "
        "Use strategy='ddp'.",
    )
    each = ({name: x[i, None] for name, x in inputs.items()} | with_pixels(network, row) for i, row in enumerate(ids))
    return torch.cat([run(**row) for row in each])


def _features_fault(network: Network, ids: Tensor) -> str | None:
    """What the language model is given in the plain pass shows exactly where a picture stands, and what it sees."""
    given: dict[str, Any] = {}

    def states(inputs: Inputs) -> Tensor:
        with network.autocast():
            return network.core.base_model(**inputs, attention_mask=torch.ones_like(ids), use_cache=False)[0]

    def fast() -> Tensor:
        inputs = Shown.of(network, ids, torch.ones_like(ids, dtype=torch.bool)).inputs()
        if "position_ids" in inputs and not inputs["position_ids"].equal(given["position_ids"]):
            raise NotImplementedError("the positions of an image's tokens depend on what comes before it")
        return states(inputs)

    pixels = with_pixels(network, ids[0])
    decoder = network.core.get_decoder()
    with exact_arithmetic(network), decoder.register_forward_pre_hook(lambda *x: given.update(x[2]), with_kwargs=True):
        try:
            expected = states(pixels)
        except ValueError as error:
            raise UsageError(
                f"A {type(network.core).__name__} refuses what its processor makes of an image. Use the model's own "
                f"processor, check `processor_kwargs`, and give a teacher by its name or folder. ({error})"
            ) from error
    masks = given.get("attention_mask")
    first = int((ids[0] == _trial_picture().id).nonzero()[0])
    assert network.sight is not None
    for kind, mask in (masks if isinstance(masks, dict) else {"": masks}).items():
        require(
            not _sees_next(mask, ids.shape[1] - 2),
            f"With an image, a {type(network.core).__name__} reads its text both ways too, so a token would see its "
            "own answer. lit_rl cannot train it on images. Choose another model.",
        )
        if _sees_next(mask, first):
            network.sight.both_ways.add("sliding" in kind)
    return fault(network, fast, lambda: expected)


def _sees_next(mask: Any, place: int) -> bool:
    """A mask that is not written out is the causal one."""
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return False
    entry = mask[0, 0, place, place + 1]
    return bool(entry == 0 if mask.is_floating_point() else entry)
