"""Each library's copy of the data, written once, in a process of its own."""

import logging
import pickle
from dataclasses import dataclass
from pathlib import Path

from loaderbench import user_code
from loaderbench.datasets.cache import build_intact, digest, require_space
from loaderbench.loaders.adapter import PLAIN_FILES
from loaderbench.settings import RunOptions
from loaderbench.sweep.plan import RunnablePlan
from loaderbench.sweep.support import adapter_of
from loaderbench.trial.environment import contained
from loaderbench.trial.job import ConversionJob, Outcome, Ranks, Request, Samples
from loaderbench.trial.server import Host

log = logging.getLogger(__name__)


class ConversionFailed(Exception):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.message)
        self.outcome = outcome


@dataclass(frozen=True)
class Copy:
    folder: Path
    files: tuple[str, ...]
    nbytes: int


class Formats:
    def __init__(self, host: Host, options: RunOptions) -> None:
        self.host, self.options = host, options
        self._failures: dict[Path, ConversionFailed] = {}

    def copy_for(self, plan: RunnablePlan, samples: Samples) -> Copy:
        """Call it before each trial: a copy that has lost files since the last is written again."""
        adapter, knobs = adapter_of(plan.config), plan.config.loader.knobs
        if origin := samples.origin:
            return Copy(samples.folder, tuple(origin.shards), origin.nbytes)
        if adapter.format == PLAIN_FILES:
            return Copy(samples.folder, (), samples.nbytes)
        own_code = knobs.get("adapter") and user_code.source_hash(knobs["adapter"])  # it may write something else
        layout = [knobs[name] for name in adapter.format_knobs]
        layout += adapter.layout(plan.config.keys(), samples.nbytes).items()
        key = digest(samples.fingerprint, plan.installation.version, layout, own_code)
        folder = self.options.data_dir / "formats" / f"{adapter.format}-{key}"
        if folder in self._failures:
            raise self._failures[folder]
        try:
            made_from = {"fingerprint": samples.fingerprint}
            sizes = dict(build_intact(folder, lambda partial: self._convert(plan, samples, partial), made_from))
        except ConversionFailed as failure:
            self._failures[folder] = failure
            raise
        return Copy(folder, tuple(sorted(sizes)), sum(sizes.values()))

    def _convert(self, plan: RunnablePlan, samples: Samples, folder: Path) -> None:
        what = f"{plan.config.dataset.name} in {plan.config.loader.name}'s format"
        require_space(folder, samples.nbytes, f"Writing {what}", "lower dataset.samples")
        log.info("Writing %s", what)
        request = Request(
            task="loaderbench.trial.opening:convert",
            job=pickle.dumps(ConversionJob(plan.config, samples.folder, folder)),
            ranks=Ranks(),
            environment=contained(adapter_of(plan.config).package, None),
            timeout_s=max(self.options.timeout_s, 60),
            watched=folder,
        )
        with self.host.exclusively():
            outcome = self.host.server(plan.installation).run(request)
        if outcome.status != "ok":
            outcome.message = f"While writing {what}: {outcome.message}"
            raise ConversionFailed(outcome)
