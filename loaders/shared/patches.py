"""Temporary patches, for settings that a library looks up by itself and takes no option for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from loaderbench.errors import Unsupported
from loaderbench.loaders.adapter import Spec

_ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute of a module or a class."""
    before = vars(owner)[name]  # as it is stored: `getattr` would bind a class method
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def ranks_as_in(spec: Spec) -> Iterator[None]:
    """Hide the process group if the spec has one rank, so that the library does not shard a rank's subset again."""
    from torch import distributed

    if spec.world_size == 1:
        before = {name: os.environ[name] for name in _ONE_RANK if name in os.environ}
        os.environ.update(_ONE_RANK)
        try:
            with patched(distributed, "is_initialized", lambda: False):
                yield
        finally:
            for name in _ONE_RANK:
                os.environ.pop(name, None)
            os.environ.update(before)
    elif distributed.is_initialized() and distributed.get_world_size() == spec.world_size:
        yield
    else:
        raise Unsupported(f"This library takes its ranks from torch.distributed: start a group of {spec.world_size}.")
