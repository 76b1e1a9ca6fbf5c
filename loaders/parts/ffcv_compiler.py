"""Steering FFCV's compiler, which is global and takes no options, while one loader is built."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numba
import torch
from ffcv.pipeline.compiler import Compiler
from filelock import FileLock
from platformdirs import user_cache_path

# Its image decoders call C through pointers, which numba cannot store.
STORABLE = ("ffcv.transforms.", "ffcv.fields.basics", "ffcv.memory_managers.os_cache")


@contextmanager
def compiling(cache: bool) -> Iterator[None]:
    """Leave steps marked `is_python` as they are. With `cache`, keep the machine code of FFCV's own steps on disk."""
    stock = Compiler.compile

    def compile(code: Callable[..., Any], signature: Any = None) -> Any:
        if getattr(code, "is_python", False):
            return code
        if not (cache and code.__module__.startswith(STORABLE)):
            return stock(code, signature)
        with patch("ffcv.pipeline.compiler.njit", lambda *args, **options: numba.njit(*args, **options, cache=True)):
            return stock(code, signature)

    with ExitStack() as stack:
        # FFCV sets torch's thread count to its own, which would change the speed of a model on the CPU.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(patch.object(Compiler, "compile", compile))
        if cache:
            folder = user_cache_path("loaderbench", ensure_exists=True) / "numba"
            stack.enter_context(FileLock(folder.with_suffix(".lock")))  # two writers can cross numba's index
            stack.enter_context(patch.object(numba.config, "CACHE_DIR", numba.config.CACHE_DIR or str(folder)))
        yield
