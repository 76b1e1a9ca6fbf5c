"""Handing trials to one of Hydra's launchers, such as submitit's for Slurm. Each job writes its own record."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from loaderbench.config.files import Callbacks, ConfigLoaderImpl, one_line
from loaderbench.config.groups import Groups
from loaderbench.errors import UsageError
from loaderbench.ranks.communicator import Communicator
from loaderbench.results.columns import TrialRow
from loaderbench.results.folder import ResultFolder
from loaderbench.settings import RunOptions
from loaderbench.storage.stores import Stores
from loaderbench.sweep import records
from loaderbench.sweep.plan import Trial
from loaderbench.sweep.runner import Runner
from loaderbench.trial.job import Outcome
from loaderbench.trial.server import Host

log = logging.getLogger(__name__)

ARRAY_JOBS = 1000  # Slurm's MaxArraySize is 1,001 by default


@dataclass(frozen=True)
class _Job:
    trials: Sequence[Trial]
    folder: ResultFolder
    options: RunOptions

    def __call__(self, config: DictConfig) -> None:
        trial = self.trials[config.trial]
        # Locked before torch is imported, since that would take CPU from another job's trial.
        with Host() as host, host.exclusively(), Stores(self.options.data_dir) as stores:
            started = datetime.now()
            records.save(self.folder, trial, Runner(host, stores, self.options, Communicator()).run(trial), started)


class Launcher:
    def __init__(self, groups: Groups, overrides: Sequence[str]) -> None:
        """`overrides` are those that start with `hydra`."""
        for override in overrides:
            key = override.lstrip("+~").partition("=")[0]
            if key.startswith(("hydra.run.dir", "hydra.sweep.", "hydra/sweeper", "hydra.sweeper")):
                raise UsageError(
                    f"{key} is loaderbench's to set: use `out` for the folder, and `experiment` for a sweep."
                )
        setup_globals()
        self.loader = ConfigLoaderImpl(groups.search_path)
        try:
            self.config = self.loader.load_configuration(None, list(overrides), RunMode.MULTIRUN)
        except (HydraException, OmegaConfBaseException) as error:
            hint = " For Slurm, install loaderbench's `slurm` extra." if "submitit" in " ".join(overrides) else ""
            raise UsageError(one_line(error) + hint) from None
        self._overrides = list(self.config.hydra.overrides.hydra)
        self._launched = 0  # a job's number names its folder

    @property
    def has_gpus(self) -> bool | None:
        """Whether the jobs ask submitit for GPUs. None for other launchers, whose jobs get what this host has."""
        settings = dict(self.config.hydra.launcher)
        if "gpus_per_node" not in settings:
            return None
        options = [*settings.items(), *settings.get("additional_parameters", {}).items()]  # the latter are sbatch's
        return any(
            value and (name.startswith("gpus") or (name == "gres" and "gpu" in value)) for name, value in options
        )

    def launch(self, trials: Sequence[Trial], folder: ResultFolder, options: RunOptions) -> list[TrialRow]:
        for trial in trials:
            folder.remove(trial.id)
        self.config.hydra.sweep.dir = place = str(folder.path / "hydra").replace("${", "\\${")
        # Each job composes its configuration anew from the overrides, and would write to ./multirun.
        quoted = QuotedString(place, Quote.single).with_quotes()
        self.config.hydra.overrides.hydra = [*self._overrides, f"hydra.sweep.dir={quoted}"]
        arrays = (trials[first : first + ARRAY_JOBS] for first in range(0, len(trials), ARRAY_JOBS))
        return [row for array in arrays for row in self._launch_array(array, folder, options)]

    def _launch_array(self, trials: Sequence[Trial], folder: ResultFolder, options: RunOptions) -> list[TrialRow]:
        started, problem = datetime.now(), "see its output"
        context = HydraContext(self.loader, Callbacks(self.config))
        launcher: Any = Plugins.instance().instantiate_launcher(context, _Job(trials, folder, options), self.config)
        try:
            launcher.launch([[f"+trial={index}"] for index in range(len(trials))], initial_job_idx=self._launched)
        except Exception as error:
            problem = (str(error).strip().splitlines() or [type(error).__name__])[0]
            log.warning("The launcher reported: %s", problem)
        self._launched += len(trials)
        rows = {record["row"]["trial_id"]: record["row"] for record in folder.records()}
        message = f"The launcher's job left no result ({problem}): its files are in hydra/."
        lost = Outcome("failed", message, cause="lost_job")
        return [rows.get(trial.id) or records.save(folder, trial, lost, started) for trial in trials]
