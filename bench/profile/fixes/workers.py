"""Fixes to a worker's process: its libraries' threads, and its allocator."""

import ctypes
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

_BLAS_SETTERS = (
    *("openblas_set_num_threads", "openblas_set_num_threads64_", "MKL_Set_Num_Threads"),
    *("scipy_openblas_set_num_threads", "scipy_openblas_set_num_threads64_"),
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_REUSED_BYTES, _LARGEST_REUSED = 2**27, 2**25  # glibc allows no larger block


def use_one_thread() -> None:
    """torch does so by itself in a worker. Other libraries start a thread for each core, in each worker."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)
    with suppress(OSError):  # not Linux
        for path in set(re.findall(r"/\S*(?:openblas|mkl_rt)\S*", Path("/proc/self/maps").read_text())):
            for name in _BLAS_SETTERS:
                with suppress(AttributeError):
                    getattr(ctypes.CDLL(path), name)(1)


def reuse_memory() -> None:
    """glibc gives large blocks back to the kernel, which has to clear their pages again for the next sample."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, _REUSED_BYTES)
