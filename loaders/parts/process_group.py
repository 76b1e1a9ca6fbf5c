"""For libraries that look up the process group themselves, and would split a share that is already this rank's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from loaderbench.datasets.errors import Unsupported
from loaderbench.loaders.spec import Spec

_ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


@contextmanager
def ranks_as_in(spec: Spec) -> Iterator[None]:
    """Within it a library sees the ranks that the spec names: those of the process group, or itself alone."""
    from torch import distributed

    if spec.world_size == 1:
        with patch.dict(os.environ, _ONE_RANK), patch.object(distributed, "is_initialized", lambda: False):
            yield
    elif distributed.is_initialized() and distributed.get_world_size() == spec.world_size:
        yield
    else:
        raise Unsupported(f"This library takes its ranks from torch.distributed: start a group of {spec.world_size}.")
