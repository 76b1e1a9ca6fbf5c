"""Name the bottleneck of one configuration: storage, decoding, transforms, the loader or the model.

It then measures the settings and optimisations that might lift it."""

import logging

from loaderbench.cli.keys import read_arguments
from loaderbench.errors import UsageError

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    arguments = read_arguments("diagnose", __doc__, argv)
    from loaderbench.cli.sweeping import finish, recording, require_one_process, show
    from loaderbench.config.expand import expand
    from loaderbench.cores import usable_cores
    from loaderbench.diagnose.ablation import Ablation, StageFailed
    from loaderbench.diagnose.output import feeding_in_words, in_units, in_words, write_diagnosis
    from loaderbench.diagnose.remedies import measure_remedies
    from loaderbench.report.confirmation import confirmation
    from loaderbench.sweep.plan import require_memory, sized_for_windows
    from loaderbench.sweep.sweep import Sweep

    require_one_process("diagnose")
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
        ablation = Ablation(config, sweep)
        with recording(options, arguments) as folder:
            try:
                found = ablation.run(folder)
            except StageFailed as failure:
                if any(folder.records()):
                    finish(folder)
                log.error("%s", failure)
                return 1
            remedies = measure_remedies(config, found.bottleneck, arguments.groups, sweep, folder)
    feeding = ablation.feeding() if config.model.name != "none" else None
    has_idle_cores = config.workers * config.ranks < usable_cores()
    sentences = [
        *in_words(found, has_idle_cores, config, remedies),
        *([feeding_in_words(feeding)] if feeding else []),
        *in_units(ablation.job, ablation.unit),
        *confirmation({"the job": ablation.job}),
    ]
    write_diagnosis(found, remedies, feeding, sentences, config.loader.name, folder)
    finish(folder, has_section=True)
    return 0
