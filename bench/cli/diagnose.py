"""Name the bottleneck of one configuration: storage, decoding, transforms, the loader or the model.

It prints that finding, and then measures the settings and optimisations that might lift it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from loaderbench.cli.keys import read_arguments
from loaderbench.errors import UsageError

if TYPE_CHECKING:
    from loaderbench.results.folder import ResultFolder

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    arguments = read_arguments("diagnose", __doc__, argv)
    from loaderbench.cli.sweeping import finish, recording, require_one_process, show
    from loaderbench.config.expand import expand
    from loaderbench.cores import usable_cores
    from loaderbench.diagnose import output
    from loaderbench.diagnose.ablation import Ablation, StageFailed
    from loaderbench.diagnose.budget import STAGES_SHARE, WINDOW_S, budget_of, seconds_of
    from loaderbench.diagnose.remedies import measure_remedies
    from loaderbench.report import terminal
    from loaderbench.report.confirmation import confirmation
    from loaderbench.sweep.forecast import warn_of_conditions
    from loaderbench.sweep.plan import require_memory, sized_for_windows
    from loaderbench.sweep.sweep import Sweep

    require_one_process("diagnose")
    arguments.groups.race_window_s = WINDOW_S
    configs, options = expand(["repeats=auto", *arguments.overrides], True, arguments.groups)
    if len(configs) > 1 or arguments.hydra_overrides:
        raise UsageError(
            "diagnose measures one configuration, on this machine: give each key one value, and no launcher."
        )
    if arguments.show:
        return show(configs, options, arguments)
    (config,) = sized_for_windows(configs)
    require_memory([config])
    with Sweep(options) as sweep:
        sweep.warm_up()
        ablation, budget_s = Ablation(config, sweep), budget_of(options)
        warn_of_conditions(ablation.plans)
        with recording(options, arguments) as folder:
            try:
                found = ablation.run(folder, STAGES_SHARE * budget_s)
            except StageFailed as failure:
                if any(folder.records()):
                    finish(folder)
                log.error("%s", failure)
                return 1
            feeding, job = ablation.feeding(), ablation.job
            details = [
                *output.in_words(found),
                *([output.feeding_in_words(feeding)] if feeding else []),
                *output.in_units(job, ablation.unit),
                *confirmation({"the job": job}),
            ]
            terminal.show(
                "\n".join(line for text in [output.headline(found), *details] for line in terminal.wrapped(text))
            )
            output.write_diagnosis(found, [], feeding, folder)
            left_s, trial_s = budget_s - ablation.spent_s, seconds_of(job.trials) / len(job.trials)
            remedies = measure_remedies(config, found.bottlenecks, arguments.groups, sweep, folder, left_s, trial_s)
    has_idle_cores = config.workers * config.ranks < usable_cores()
    gains = output.gains_in_words(remedies)
    advice = [
        *(
            output.other_remedies_in_words(remedies)
            if remedies
            else output.untried_advice(found.bottleneck, has_idle_cores, config)
        ),
        *output.how_to_go_on(found, remedies, options, folder, ablation.spent_s),
    ]
    output.write_diagnosis(found, remedies, feeding, folder)
    output.write_section(
        found, [f"{output.headline(found)} {gains}".strip(), *details, *advice], config.loader.name, folder
    )
    _finish(folder, [gains, *advice])
    return 0


def _finish(folder: "ResultFolder", unsaid: Sequence[str]) -> None:
    """Print what followed the finding, with the trials' warnings, and write the report."""
    from loaderbench.report import terminal
    from loaderbench.report.overview import Overview
    from loaderbench.report.page import publish
    from loaderbench.results.load import read_results

    overview = Overview.of(read_results([folder.path]))
    rest = [replace(section, sentences=unsaid) for section in overview.sections if section.name == "diagnose"]
    terminal.show(f"\n{terminal.answer_text(replace(overview, sections=rest))}")
    print(f"\nReport: {publish(overview, folder.path)}")
