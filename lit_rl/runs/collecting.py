"""Sharded tensors in one piece again, in a mapped file. A rank never holds more than one shard of another's."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import torch
import torch.distributed as dist
from lightning import Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor

from lit_rl.runs.folder import writing
from lit_rl.runs.ranks import gather
from lit_rl.runs.spool import Entry, align, append, mapped, scratch_folder


def collect(
    trainer: Trainer,
    tensors: Sequence[Tensor],
    near: str | os.PathLike,
    dtypes: Sequence[torch.dtype] | None = None,
    for_all: bool = False,
) -> list[Tensor]:
    """All ranks must call it. The first gets the tensors, and the others get empty ones.

    Args:
        near: Where the file is to lie. Its space is free again once the tensors are gone.
        for_all: Every rank gets them. The ranks of one machine share a file.
    """
    entries = [Entry(x.shape, dtype) for x, dtype in zip(tensors, dtypes or [x.dtype for x in tensors], strict=True)]
    writes = trainer.local_rank == 0 if for_all else trainer.is_global_zero
    folder = scratch_folder(near)
    file: IO[bytes] | None = None
    failure: OSError | None = None

    def make() -> tuple[int, str]:
        nonlocal file
        if not writes:
            return -1, ""
        with writing(folder):
            file = os.fdopen((made := tempfile.mkstemp(dir=folder, prefix=".weights-"))[0], "w+b")
        stack.callback(_close, file)
        naming.callback(os.unlink, made[1])
        return trainer.node_rank, made[1]

    def join() -> None:
        nonlocal file
        if for_all and not writes:
            file = stack.enter_context(Path(names[trainer.node_rank]).open("rb"))  # noqa: SIM115

    def report() -> None:
        if failure:
            with writing(folder):
                raise failure

    with ExitStack() as stack:
        with ExitStack() as naming:  # The file loses its name while it is empty, so a kill leaves nothing behind.
            names = dict(gather(trainer, make))
            gather(trainer, join)
        for tensor, entry in zip(tensors, entries, strict=True):
            for part in _parts(tensor.detach(), entry.dtype):
                try:
                    if file and writes and not failure:
                        align(file) if part is None else append(file, part)
                except OSError as error:  # The others go on sending, so this rank must go on receiving.
                    failure = error
        gather(trainer, report)
        return mapped(file, entries) if file else [torch.empty(0) for _ in tensors]


def _parts(tensor: Tensor, dtype: torch.dtype) -> Iterator[Tensor | None]:
    """Each rank's rows in turn, and then None."""
    if isinstance(tensor, DTensor):
        own, group = tensor.to_local(), tensor.device_mesh.get_group()
        for rank, like in enumerate(torch.empty(tensor.shape, device="meta").chunk(group.size())):
            part = own.to(dtype) if rank == group.rank() else own.new_empty(like.shape, dtype=dtype)
            dist.broadcast(part, group=group, group_src=rank)
            yield part
    else:
        yield tensor.to(dtype)
    yield None


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # A full disk has been reported already.
        file.close()
