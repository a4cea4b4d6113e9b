"""Weights that stay in their files until they are used.

A module is made before anyone knows where it will run. Widening or quantising its weights then would give every rank
a whole model of its own. So a weight is at first only a way to read it. Its first use makes it an ordinary parameter,
and a sharded run instead reads just its own part.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from lit_rl.internals import intercepting_reads

Read = Callable[[], Tensor]
# What can be asked of a weight without its values.
_OUTWARD = {"shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "dtype", "element_size", "itemsize"}
_OUTWARD |= {"is_floating_point", "is_complex", "device", "is_cpu", "is_cuda", "is_meta", "layout", "nbytes"}
_OUTWARD |= {"requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "retains_grad", "__hash__"}
# With these, transformers joins the weights of a mixture's experts as it loads them.
_JOINS = {"detach", "stack", "cat", "transpose", "contiguous"}
listing = ContextVar("listing", default=False)


class Deferred(Tensor):
    """`read()` gives its values, in any type. Nothing ever writes to what that returns."""

    read: Read

    def fill(self) -> None:
        with torch.inference_mode(False):
            settle(self, self.read().to(self.dtype, copy=True))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if (func.__self__.__name__ if name in ("__get__", "__set__") else name) in _OUTWARD:
            return nn.Parameter.__torch_function__(func, types, args, kwargs)
        tensors: list[Tensor] = []
        map_aggregate((args, kwargs), lambda x: tensors.append(x) if isinstance(x, Tensor) else None)
        if name in _JOINS and all(type(x) is Deferred and not isinstance(x, nn.Parameter) for x in tensors):
            return args[0] if name == "detach" else _joined(func, args, kwargs)
        for tensor in tensors:
            if isinstance(tensor, Deferred):
                tensor.fill()
        return func(*args, **kwargs)


class DeferredParameter(Deferred, nn.Parameter):
    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), twin(self))


def _placeholder(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """It takes no memory. Should anything read it after all, it spoils the result for all to see."""
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device="cpu").expand(shape)


def _waiting(read: Read, shape: torch.Size, dtype: torch.dtype) -> Deferred:
    tensor: Any = _placeholder(shape, dtype).detach()
    tensor.__class__, tensor.read = Deferred, read
    return tensor


def _joined(func: Any, args: Any, kwargs: Any) -> Deferred:
    def with_parts(make: Callable[[Deferred], Tensor]) -> Tensor:
        given, named = map_aggregate(parts, lambda x: make(x) if isinstance(x, Deferred) else x)
        return func(*given, **named)

    # On its way, a part may be filled by some other use. Its `read` is kept here.
    parts: Any = map_aggregate(
        (args, kwargs), lambda x: _waiting(x.read, x.shape, x.dtype) if type(x) is Deferred else x
    )
    like = with_parts(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"))
    return _waiting(lambda: with_parts(lambda x: x.read().to(x.dtype)), like.shape, like.dtype)


def settle(tensor: Any, value: Tensor) -> None:
    """Give it this very data, without reading what it had."""
    if isinstance(tensor, Deferred):
        tensor.__class__ = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor  # type: ignore[assignment]
        del tensor.read
    tensor.data = value


def defer(parameter: Any, read: Read, dtype: torch.dtype | None = None) -> None:
    settle(parameter, _placeholder(parameter.shape, dtype or parameter.dtype))
    parameter.__class__, parameter.read = DeferredParameter, read


def defer_to(parameter: Tensor, values: Tensor, dtype: torch.dtype | None = None) -> None:
    """`values` are copied at the first use, and so must not change."""
    defer(parameter, lambda: values, dtype)


def stored(tensor: Tensor) -> Tensor:
    """Its values, to be read only, and perhaps in another type. A deferred weight stays so."""
    return tensor.read() if isinstance(tensor, Deferred) else tensor.detach()


def twin(parameter: nn.Parameter) -> nn.Parameter:
    """Another parameter on the same data."""
    if not isinstance(parameter, Deferred):
        return nn.Parameter(parameter.data, parameter.requires_grad)
    other = nn.Parameter(_placeholder(parameter.shape, parameter.dtype), parameter.requires_grad)
    defer(other, parameter.read)
    return other


def recast(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    if (before := parameter.dtype) == dtype:
        return
    if isinstance(parameter, Deferred):
        read = parameter.read
        defer(parameter, read if before == torch.float32 else lambda: read().to(before), dtype)
    elif type(parameter) is nn.Parameter and parameter.is_cpu and parameter.ndim > 1:
        defer_to(parameter, parameter.data, dtype)
    else:
        parameter.data = parameter.data.to(dtype)


def unread_state(module: Any) -> dict[str, Tensor]:
    """Its `state_dict`, with the parameters themselves, unread. The scales of deferred 4-bit weights are left out."""
    before = listing.set(True)
    try:
        return module.state_dict(keep_vars=True)
    finally:
        listing.reset(before)


def load_deferred(module: Any, state: Mapping[str, Tensor]) -> None:
    """Like `load_state_dict`, for a `state` that is known to fit, and whose tensors will not change."""
    parameters, rest = dict(module.named_parameters(remove_duplicate=False)), {}
    for name, value in state.items():
        parameter: Any = parameters.get(name)
        if parameter is value:
            continue
        if type(parameter) in (nn.Parameter, DeferredParameter) and parameter.is_cpu and parameter.ndim > 1:
            defer_to(parameter, value)
        else:
            rest[name] = value
    module.load_state_dict(rest, strict=False)


@contextmanager
def loading_deferred() -> Iterator[None]:
    """Within it, `from_pretrained` leaves matrices in their mapped files. Pass its model to `finish_loading`."""

    def read(values: Tensor, dtype: torch.dtype | None) -> Tensor:
        if values.ndim < 2 or not values.is_floating_point():
            return values.to(dtype)
        tensor: Any = _waiting(lambda: values, values.shape, dtype or values.dtype)
        tensor.mapped = values if values.dtype == tensor.dtype else None
        return tensor

    with intercepting_reads(read):
        yield


def finish_loading(model: nn.Module) -> None:
    """A weight that can be used as it is stored needs no copy, then or later."""
    for tensor in (*model.parameters(), *model.buffers()):
        mapped = vars(tensor).pop("mapped", None)
        if not isinstance(tensor, Deferred):
            continue
        if mapped is not None:
            settle(tensor, mapped)
        elif isinstance(tensor, nn.Parameter):
            defer(tensor, tensor.read)
        else:
            tensor.fill()
