"""Counts the bytes of the tensors that are made inside a `with` block and are alive at once."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorBytes(TorchDispatchMode):
    """With a `limit`, it runs out of memory as a GPU does."""

    def __init__(self, limit=float("inf")):
        super().__init__()
        self.limit, self.sizes, self.live, self.peak = limit, {}, 0, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        # In inference mode, an operation arrives before it is broken into those that make the temporaries.
        if operation.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return operation.decompose(*args, **kwargs or {})
        result = operation(*args, **kwargs or {})
        given = {id(storage) for storage in storages((args, kwargs))}
        for storage in storages(result):
            if id(storage) not in given and id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.live += storage.nbytes()
                weakref.finalize(storage, self.free, id(storage))
        if self.live > self.limit:
            raise torch.OutOfMemoryError("over the test's limit")
        self.peak = max(self.peak, self.live)
        return result

    def free(self, key):
        self.live -= self.sizes.pop(key)


def storages(values):
    return [x.untyped_storage() for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
