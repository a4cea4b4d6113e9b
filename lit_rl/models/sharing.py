"""Copies of a model that take no memory for its weights."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from lit_rl.models.deferred import twin
from lit_rl.models.quantize import is_quantised

M = TypeVar("M", bound=nn.Module)


def sharing_copy(model: M, own: Iterable[nn.Parameter] = (), same: Iterable[object] = ()) -> M:
    """New layers, configs and parameters on the same data, so the copy can be frozen, cast or sharded by itself.

    Args:
        own: Parameters whose data is copied too.
        same: Objects that both models hold. So do quantised layers, whose state lies outside their parameters.
    """
    apart = set(map(id, own))
    memo: dict[int, Any] = {id(p): twin(p) for p in model.parameters() if id(p) not in apart}
    memo |= {id(layer): layer for layer in model.modules() if is_quantised(layer)}
    return copy.deepcopy(model, memo | {id(each): each for each in same})
