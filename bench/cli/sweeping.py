"""What `run`, `verify` and `prepare` do with their arguments."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from loaderbench.cli.keys import Arguments
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.config.rules import for_verifying
from loaderbench.datasets.errors import UsageError
from loaderbench.results.columns import WENT_WRONG
from loaderbench.results.folder import ResultFolder
from loaderbench.sweep.destination import check_destination, open_destination
from loaderbench.sweep.plan import Plan, in_rounds
from loaderbench.sweep.sweep import Sweep

log = logging.getLogger(__name__)


def sweep(command: str, arguments: Arguments) -> int:
    groups = Groups(arguments.config_dir)
    overrides = ["repeats=1", *arguments.overrides] if command == "verify" else arguments.overrides
    configs, options = expand(overrides, arguments.multirun, groups)
    if command == "verify":
        configs = for_verifying(configs)
    if arguments.show:
        print(yaml.safe_dump_all((config.keys() for config in configs), sort_keys=False, allow_unicode=True), end="")
        return 0
    launcher = None
    if arguments.hydra_overrides:
        from loaderbench.sweep.launcher import Launcher

        launcher = Launcher(groups, arguments.hydra_overrides)
    check_destination(options.out)
    with Sweep(options) as running:
        is_lead = running.sweeps.rank == 0
        if not is_lead:
            logging.getLogger("loaderbench").setLevel(logging.ERROR)
        if command == "prepare":
            return _prepare(running, running.plan(configs))
        if launcher is None:
            running.warm_up()
        trials = in_rounds(command, running.plan(configs), options.repeats)
        if not is_lead:
            running.run(trials, ResultFolder(Path()))
            return 0
        folder = open_destination(options.out, arguments.command_line)
        try:
            statuses = {row["status"] for row in running.run(trials, folder, launcher)}
        except (KeyboardInterrupt, OSError) as error:
            return _stopped(folder, error)
    _publish(folder)
    return 0 if "ok" in statuses and not statuses & set(WENT_WRONG) else 1


def _prepare(running: Sweep, plans: Sequence[Plan]) -> int:
    obstacles = running.stage(plans)
    for message in dict.fromkeys(f"{outcome.status}: {outcome.message}" for outcome in obstacles):
        log.warning("%s", message)
    print(f"Ready for {len(plans) - len(obstacles)} of {len(plans)} configurations, in {running.options.data_dir}")
    return int(len(obstacles) == len(plans) or any(outcome.status in WENT_WRONG for outcome in obstacles))


def _publish(folder: ResultFolder) -> None:
    from loaderbench.report.publish import publish
    from loaderbench.report.terminal import print_ranking
    from loaderbench.results.load import load_results

    print_ranking(load_results(folder.path))
    print(f"\nReport: {publish([folder.path], folder.path)}")


def _stopped(folder: ResultFolder, error: BaseException) -> int:
    from loaderbench.results.tables import write_tables

    with suppress(UsageError, OSError):  # no trial has ended yet, or the disk is full
        write_tables([folder.path], folder.path)
    cause = f"Stopped, since a file could not be used: {error}." if isinstance(error, OSError) else "Stopped."
    log.warning("%s Finished trials are kept: the same command with out=%s goes on from here.", cause, folder.path)
    return 1 if isinstance(error, OSError) else 130
