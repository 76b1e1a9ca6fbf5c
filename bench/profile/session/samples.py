"""The stack samples of all the job's processes, in a size that does not grow as workers come and go."""

import copy
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from loaderbench.profile.recorder import channel
from loaderbench.profile.recorder.channel import Kind, LoopTimes, ProcessSamples, Role, Site

Seconds = dict[Site, float]
FEWEST_SAMPLES = 8  # from which shares are given
_LOOP_ROLES = (Role.METERED, Role.WAIT, Role.STEP, Role.MODEL, Role.DEVICE, Role.PAUSE)
_MOST_PROCESSES = 1024  # whose loops are kept


@dataclass
class Samples:
    """Those of one loader, or of one process's loop."""

    sites: channel.SiteSums = field(default_factory=dict)
    transforms: set[str] = field(default_factory=set)
    loop: LoopTimes = field(default_factory=LoopTimes)

    def seconds(self, *roles: Role) -> Seconds:
        return {site: seconds for site, (seconds, _) in self.sites.items() if site.role in roles}

    def count(self, *roles: Role) -> int:
        return sum(count for site, (_, count) in self.sites.items() if site.role in roles)

    @property
    def loop_s(self) -> float:
        return sum(self.seconds(*_LOOP_ROLES).values())

    @property
    def has_loop(self) -> bool:
        """Whether enough of a training loop was sampled to give shares of it."""
        return self.loop.steps >= 3 and self.count(*_LOOP_ROLES) >= 2 * FEWEST_SAMPLES

    def loop_share(self, *roles: Role) -> float:
        return sum(self.seconds(*roles).values()) / self.loop_s


class JobSamples:
    def __init__(self, folder: Path) -> None:
        self.loops: dict[int, Samples] = {}  # by pid
        self._folder = folder
        self._loaders: dict[str, Samples] = defaultdict(Samples)  # by key
        self._producers: dict[int, Samples] = defaultdict(Samples)  # of no known loader, by their pid or their parent's

    def collect_ended(self, ranks: set[int]) -> None:
        """Takes in the files of the processes that have ended, and removes them. `ranks` are those with loaders."""
        for path in self._folder.glob("*.samples"):
            if not psutil.pid_exists(int(path.name.partition("-")[0])):
                self._add(path, ranks)
                path.unlink()

    def with_running(self, ranks: set[int]) -> "JobSamples":
        """A copy that also has what the other processes have published so far."""
        whole = copy.deepcopy(self)
        for path in self._folder.glob("*.samples"):
            whole._add(path, ranks)
        return whole

    def of_loader(self, key: str) -> Samples:
        return self._loaders[key]

    def producers(self, pid: int, key: str) -> Seconds:
        """The threads and processes that make batches for a loader of this process, outside torch's fetcher."""
        found = self._loaders[key] if self._loaders[key].count(Role.PRODUCER) else self._producers[pid]
        return found.seconds(Role.PRODUCER)

    def _add(self, path: Path, ranks: set[int]) -> None:
        if not (found := channel.get_in_place(path, ProcessSamples)):
            return
        loop = Samples(loop=LoopTimes(**found.loop))
        is_rank = found.pid in ranks or loop.loop.steps
        producers = self._producers[found.pid if is_rank else found.parent]
        for fields, seconds, count in found.sites:
            site = Site._make(fields)
            site = site._replace(role=Role(site.role), kind=Kind(site.kind))
            owner = self._loaders[site.key] if site.key else producers if site.role == Role.PRODUCER else loop
            channel.add_samples(owner.sites, site._replace(key=""), seconds, count)
        for key, names in found.transforms.items():
            self._loaders[key].transforms.update(names)
        if (loop.loop.steps or loop.count(Role.CALLED_IN_LOOP)) and len(self.loops) < _MOST_PROCESSES:
            self.loops[found.pid] = loop
