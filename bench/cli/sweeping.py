"""What `run`, `verify` and `prepare` do with their arguments, in steps that `diagnose` and `tune` take too."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from loaderbench.cli.keys import Arguments
from loaderbench.config.expand import Stage, stages_of
from loaderbench.config.groups import Groups
from loaderbench.config.rules import for_verifying
from loaderbench.errors import UsageError
from loaderbench.ranks.communicator import torchrun_size
from loaderbench.results.columns import WENT_WRONG, TrialRow
from loaderbench.results.folder import ResultFolder
from loaderbench.settings import Config, RunOptions
from loaderbench.sweep.forecast import announce_data, announce_run
from loaderbench.sweep.plan import Plan, in_rounds, require_memory, sized_for_windows
from loaderbench.sweep.race import Race
from loaderbench.sweep.records import open_destination
from loaderbench.sweep.sweep import Sweep

if TYPE_CHECKING:
    from loaderbench.sweep.launcher import Launcher

log = logging.getLogger(__name__)


def sweep(command: str, arguments: Arguments) -> int:
    groups = arguments.groups
    overrides = ["repeats=1", *arguments.overrides] if command == "verify" else arguments.overrides
    launcher = launcher_for(arguments.hydra_overrides, groups)
    stages = stages_of(overrides, arguments.multirun, groups)
    if command == "verify":  # an audit does not depend on the timing, so the stages may share configurations
        stages = [Stage(for_verifying(_configs_of(stages)), stages[0].options)]
    else:
        stages = [Stage(sized_for_windows(configs), options) for configs, options in stages]
    configs, options = _configs_of(stages), stages[0].options
    if arguments.show:
        return show(configs, options, arguments)
    if launcher is None and command != "prepare":
        require_memory(configs)
    with Sweep(options) as running:
        is_lead = running.sweeps.rank == 0
        if not is_lead:
            logging.getLogger("loaderbench").setLevel(logging.ERROR)
        if command == "prepare":
            return _prepare(running, running.plan(configs))
        if command == "run":
            announce_data(configs)
        if launcher is None:
            running.warm_up()
        plans = [running.plan(stage.configs) for stage in stages]  # so bad data is refused before any trial
        if command == "run":
            announce_run([(own, stage.options) for own, stage in zip(plans, stages, strict=True)], launcher is None)

        def measure(folder: ResultFolder) -> list[TrialRow]:
            if command == "verify":
                trials = in_rounds(command, plans[0], options.repeats or 1)
                return running.run([replace(trial, audits_resume=True) for trial in trials], folder, launcher)
            rows, spare_s, decision = list[TrialRow](), 0.0, ""
            for stage, own in zip(stages, plans, strict=True):
                race = Race(own, running, folder, launcher, options=stage.options)
                spare_s = race.run(spare_s)
                rows += race.rows + race.long_runs
                if stage.options.then and is_lead:
                    decision = _show_decision(folder, decision)
                    log.info("Going on with experiment=%s. Ctrl-C keeps what has been measured.", stage.options.then)
            return rows

        if not is_lead:
            measure(ResultFolder(Path()))
            return 0
        with recording(options, arguments) as folder:
            rows = measure(folder)
    finish(folder)
    return exit_status(rows)


def _configs_of(stages: Sequence[Stage]) -> list[Config]:
    return list({config.id: config for stage in stages for config in stage.configs}.values())


def _show_decision(folder: ResultFolder, shown: str) -> str:
    """Prints the decision so far, unless it is the one already `shown`, and returns it."""
    from loaderbench.report import terminal
    from loaderbench.report.overview import Overview
    from loaderbench.results.load import read_results

    text = terminal.decision_text(Overview.of(read_results([folder.path])))
    if text != shown:
        terminal.show(f"\n{text}\n")
        sys.stdout.flush()  # or a pipe would hold it back until the end
    return text


def show(configs: Sequence[Config], options: RunOptions, arguments: Arguments) -> int:
    shared = options.keys() if arguments.resolve else {}
    print(
        yaml.safe_dump_all((config.keys() | shared for config in configs), sort_keys=False, allow_unicode=True), end=""
    )
    return 0


def launcher_for(overrides: Sequence[str], groups: Groups) -> "Launcher | None":
    """Call it before expanding any key: it tells `groups` whether the jobs will have GPUs."""
    if not overrides:
        return None
    require_one_process("A launcher")
    from loaderbench.sweep.launcher import Launcher

    launcher = Launcher(groups, overrides)
    groups.has_gpus = launcher.has_gpus
    return launcher


def require_one_process(what: str) -> None:
    if (torchrun_size() or 1) > 1:
        raise UsageError(f"{what} starts its own ranks: run it without torchrun.")


@contextmanager
def recording(options: RunOptions, arguments: Arguments) -> Iterator[ResultFolder]:
    """The result folder. If the work in it is cut short, what was finished gets its CSVs."""
    folder = open_destination(options.out, arguments.command_line)
    try:
        yield folder
    except (KeyboardInterrupt, OSError) as error:
        from loaderbench.results.tables import write_tables

        with suppress(UsageError, OSError):  # no trial has ended yet, or the disk is full
            write_tables([folder.path], folder.path)
        log.debug("", exc_info=error)
        cause = f"Stopped, since a file could not be used: {error}." if isinstance(error, OSError) else "Stopped."
        log.warning("%s Finished trials are kept: the same command with out=%s goes on from here.", cause, folder.path)
        raise SystemExit(1 if isinstance(error, OSError) else 130) from None


def finish(folder: ResultFolder, has_section: bool = False) -> None:
    """Print the answer, which is the command's own section or else the ranking, and write the report."""
    from loaderbench.report import terminal
    from loaderbench.report.overview import Overview
    from loaderbench.results.load import read_results

    overview = Overview.of(read_results([folder.path]))
    terminal.show(terminal.answer_text(overview) if has_section else terminal.ranking_text(overview))
    from loaderbench.report.page import publish  # after the answer, which need not wait for matplotlib

    print(f"\nReport: {publish(overview, folder.path)}")


def exit_status(rows: Sequence[TrialRow]) -> int:
    statuses = {row["status"] for row in rows}
    return 0 if "ok" in statuses and not statuses & set(WENT_WRONG) else 1


def _prepare(running: Sweep, plans: Sequence[Plan]) -> int:
    obstacles = running.stage(plans)
    for message in dict.fromkeys(f"{outcome.status}: {outcome.message}" for outcome in obstacles):
        log.warning("%s", message)
    print(f"Ready for {len(plans) - len(obstacles)} of {len(plans)} configurations, in {running.options.data_dir}")
    return int(len(obstacles) == len(plans) or any(outcome.status in WENT_WRONG for outcome in obstacles))
