"""Keeps freed memory in the process while it trains on a CPU.

glibc hands each large tensor back to the system when it is freed, and the next one then faults on every
page. That costs about a fifth of a step. Reusing the memory changes no result.
"""

import ctypes
import mmap
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h
MADV_HUGEPAGE = 14  # from mman.h
MOST_WEIGHTS = 2**31  # A larger model's temporary tensors leave holes of several gigabytes, so it keeps nothing.


def keep_freed_memory(keep: bool) -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0 if keep else 2**16)
    libc.mallopt(M_TRIM_THRESHOLD, -1 if keep else 2**26)
    if keep:
        _grow_in_huge_pages(libc)
    else:
        libc.malloc_trim(0)


def return_freed_memory() -> None:
    """The opposite, for a sharded run. Its buffers of many sizes would leave holes as large as the shards."""
    keep_freed_memory(False)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)


def _grow_in_huge_pages(libc: ctypes.CDLL) -> None:
    """The heap keeps growing for some steps, and huge pages make that 512 times fewer faults.

    A large block is marked and freed at once, so that later tensors are cut from it. Until then it takes no memory.
    """
    size = os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
