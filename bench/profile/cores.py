"""Whether loading lacks cores, or storage, or is held up by other programs."""

from loaderbench.profile.fields import LoaderProfile
from loaderbench.profile.job import NOTABLE
from loaderbench.profile.resources import Resources

_OTHERS_SHARE, _IDLE_SHARE = 0.2, 0.2  # of the cores
_LEAST_CPU_SHARE = 0.125
_NOTABLE_QUEUING = 0.15  # of a batch's loading time


def useful_workers(cores: float, cpu_share: float | None, queued_share: float | None) -> int:
    """How many workers these cores can carry. One that waits for storage needs no core, but one that queues does.

    Args:
        cores: Those of one rank.
        cpu_share: The share of its loading time in which a worker computed.
        queued_share: The share in which it was ready, and waited for a core.
    """
    needs_core = (cpu_share or 1) / max(1 - (queued_share or 0), 1e-3)
    return max(1, round(cores / min(1.0, max(needs_core, _LEAST_CPU_SHARE))))


def is_host_busy(used: Resources) -> bool:
    """Whether other programs took a good part of the cores, and left none idle."""
    return (used.others_share or 0) >= _OTHERS_SHARE and (used.idle_share or 0) <= _IDLE_SHARE


def is_held_up(loader: LoaderProfile, used: Resources) -> bool:
    """Whether other programs slowed this loader."""
    return is_host_busy(used) and (loader.load_queued_share or 0) >= _NOTABLE_QUEUING


def is_only_held_up(loader: LoaderProfile, used: Resources) -> bool:
    """Whether other programs slowed it, and it would feed the step if it never had to wait for a core."""
    workers = (loader.settings or {}).get("num_workers", 0)
    alone_ms = (loader.load_ms or 0) * (1 - (loader.load_queued_share or 0))
    return is_held_up(loader, used) and alone_ms <= (workers or NOTABLE) * (loader.step_ms or 0)
