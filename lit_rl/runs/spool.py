"""Tensors that lie in a file instead of in a process's own memory, for when there is a whole model of them."""

import mmap
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple

import torch
from torch import Tensor, nn

from lit_rl.models.deferred import settle, stored

ALIGNMENT = 64  # as PyTorch's own, so that kernels give the same bits
PIECE = 2**20  # numbers


class Entry(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype

    @property
    def room(self) -> int:
        return -(-self.shape.numel() * self.dtype.itemsize // ALIGNMENT) * ALIGNMENT


def scratch_folder(near: str | os.PathLike) -> Path:
    """The closest folder that exists. The temporary folder, which is often small or in memory, is the last resort."""
    near = Path(near).absolute()
    folder = next(path for path in (near, *near.parents) if path.is_dir())
    return folder if os.access(folder, os.W_OK) else Path(tempfile.gettempdir())


def append(file: IO[bytes], values: Tensor) -> None:
    """NumPy gets copies, since PyTorch can no longer free in place what NumPy has seen, as FSDP must."""
    for piece in values.detach().reshape(-1).split(PIECE):
        file.write(piece.to("cpu", copy=True, memory_format=torch.contiguous_format).view(torch.uint8).numpy().data)


def align(file: IO[bytes]) -> None:
    file.write(bytes(-file.tell() % ALIGNMENT))
    file.flush()


def mapped(file: IO[bytes], entries: Iterable[Entry], shared: bool = False) -> list[Tensor]:
    """They outlast the file's name. A change to one goes to the file if it is `shared`, and else to private memory."""
    size, start, tensors = os.fstat(file.fileno()).st_size, 0, []
    memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY) if size else b""
    with torch.inference_mode(False):
        for entry in entries:
            count = entry.shape.numel()
            flat = torch.frombuffer(memory, dtype=entry.dtype, count=count, offset=start) if count else torch.empty(0)
            tensors.append(flat.to(entry.dtype).view(entry.shape))
            start += entry.room
    return tensors


def spooled(tensors: Iterable[Tensor], near: str | os.PathLike) -> list[Tensor]:
    """Copies in a file that has no name. Given a generator, only one tensor at a time is in memory."""
    with tempfile.TemporaryFile(dir=scratch_folder(near)) as file:
        entries = []
        for tensor in tensors:
            entries.append(Entry(tensor.shape, tensor.dtype))
            append(file, tensor)
            align(file)
        return mapped(file, entries, shared=True)


def move_to_file(dtypes: dict[nn.Parameter, torch.dtype], near: str | os.PathLike) -> None:
    """Give each parameter its type, with its data in a file."""
    values = spooled((stored(p).to(p.dtype).to(dtype) for p, dtype in dtypes.items()), near)
    for parameter, value in zip(dtypes, values, strict=True):
        settle(parameter, value)
