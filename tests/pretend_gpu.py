"""A GPU for machines that have none: real values on the CPU, under CUDA's rules on where a tensor may be used.

It is called `cpu:1`, so autocast and Lightning treat it as they do a CPU. Which device a tensor is on is a mark on its
storage. It covers placement, and the branches on `is_cpu`. It knows nothing of kernels, streams, memory or NCCL.
"""

import threading
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

from lit_rl.sampling import slot_decoding

GPU, HOST = torch.device("cpu", 1), torch.device("cpu")
aten, Plain = torch.ops.aten, torch._C.TensorBase  # `Plain` keeps the methods that are replaced on `Tensor`.
MAY_MIX = {aten.copy_, aten._has_compatible_shallow_copy_type, aten.set_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def is_on_gpu(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):  # transformers builds some masks under `vmap`.
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return "on_gpu" in Plain.untyped_storage(tensor).__dict__


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _put_on_gpu(result):
    for tensor in _tensors([result]):
        Plain.untyped_storage(tensor).on_gpu = True
    return result


class _Rules(TorchDispatchMode):
    """An operation's results are where its inputs are, and its inputs must all be in one place."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket
        if name in MAY_MIX:
            return operation(*args, **kwargs)
        inputs = _tensors((*args, *kwargs.values()))
        if there := any(map(is_on_gpu, inputs)):
            if name is aten.index_put and type(torch._C._current_autograd_node()).__name__ == "IndexPutBackward0":
                _put_on_gpu(args[2])  # C++ makes these zeros from options, which do not hold the mark.
            # The host's indices may index a tensor on the GPU, and the host's scalars mix with anything.
            for tensor in _tensors((args[0], *args[2:])) if name in INDEXING else inputs:
                if tensor.ndim and not is_on_gpu(tensor):
                    raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got the CPU's too")
            if operation is aten.mm.dtype:  # Only CUDA has this kernel.
                return _put_on_gpu(args[0].to(args[2]) @ args[1].to(args[2]))
        if kwargs.get("device") == GPU:
            there, kwargs = True, kwargs | {"device": HOST}
        result = operation(*args, **kwargs)
        return _put_on_gpu(result) if there else result


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device, dtype):
        ctx.origin = tensor.device, tensor.dtype
        with torch._C._DisableTorchDispatch():
            moved = Plain.to(tensor, HOST, dtype, copy=True)
        return _put_on_gpu(moved) if device == GPU else moved

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, *ctx.origin), None, None


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if device is None or device.type != "cpu":
        return Plain.to(tensor, *args, copy=copy, **kwargs)
    if (device == GPU) == is_on_gpu(tensor) or torch._C._are_functorch_transforms_active():  # `vmap` loses the mark.
        return Plain.to(tensor, HOST, dtype or tensor.dtype, copy=copy)
    return _Move.apply(tensor, device, dtype or tensor.dtype)


def _numpy(tensor, *, force=False):
    if is_on_gpu(tensor) and not force:
        raise TypeError("can't convert a tensor on the GPU to numpy")
    return Plain.numpy(tensor, force=force)


def _from_data(make):
    """These build their result before any operation is dispatched."""

    def made(data, *args, device=None, **kwargs):
        if device is None or torch.device(device).type != "cpu":
            return make(data, *args, device=device, **kwargs)
        return make(data, *args, device=HOST, **kwargs).to(device)

    return made


def _new_tensor(tensor, data, dtype=None, device=None):
    return torch.tensor(data, dtype=dtype or tensor.dtype, device=device or tensor.device)


@contextmanager
def pretend_gpu():
    """Within it, a Trainer on one device runs on `GPU`. Afterwards PyTorch and Lightning are as they were."""
    pad, run = torch._C._nn.pad_sequence, threading.Thread.run
    _device_constructors()  # PyTorch lists these once, and must not find the replacements.

    def pad_sequence(rows, *args):  # C++ makes its result from the rows' options, which do not hold the mark.
        with torch._C._DisableTorchDispatch():
            result = pad(rows, *args)
        if len({is_on_gpu(row) for row in rows}) > 1:
            raise RuntimeError("Expected all tensors to be on the same device, but pad_sequence got the CPU's too")
        return _put_on_gpu(result) if is_on_gpu(rows[0]) else result

    def run_by_the_rules(thread):  # A mode belongs to one thread.
        with _Rules():
            run(thread)

    replacements = {
        Tensor: {
            "device": property(lambda x: GPU if is_on_gpu(x) else Plain.device.__get__(x)),
            "is_cpu": property(lambda x: not is_on_gpu(x) and Plain.is_cpu.__get__(x)),
            "to": _to,
            "cpu": lambda x: x.to(HOST),
            "numpy": _numpy,
            "new_tensor": _new_tensor,
        },
        torch: {"tensor": _from_data(torch.tensor), "as_tensor": _from_data(torch.as_tensor)},
        torch._C._nn: {"pad_sequence": pad_sequence},
        torch.accelerator: {"device_index": lambda _: nullcontext()},
        threading.Thread: {"run": run_by_the_rules},
        SingleDeviceStrategy: {"root_device": property(lambda _: GPU, lambda *_: None)},
        CPUAccelerator: {"setup_device": lambda *_: None},
        slot_decoding: {"CPU_CHECK_INTERVAL": slot_decoding.ACCELERATOR_CHECK_INTERVAL},
    }
    with ExitStack() as undo:
        for owner, attributes in replacements.items():
            for name, value in attributes.items():
                undo.enter_context(patch.object(owner, name, value))
        undo.enter_context(_Rules())
        yield GPU
