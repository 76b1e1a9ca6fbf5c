"""Name the bottleneck of one configuration: storage, decoding, transforms, the loader or the model."""

import logging

from loaderbench.cli.keys import read_arguments
from loaderbench.datasets.errors import UsageError

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    arguments = read_arguments("diagnose", __doc__, argv)
    from loaderbench.cli.sweeping import finish, recording, require_one_process, show
    from loaderbench.config.expand import expand
    from loaderbench.config.groups import Groups
    from loaderbench.diagnose.diagnosis import diagnose, in_words
    from loaderbench.diagnose.ladder import Ladder, RungFailed
    from loaderbench.diagnose.output import write_diagnosis
    from loaderbench.sweep.sweep import Sweep

    require_one_process("diagnose")
    configs, options = expand(["repeats=3", *arguments.overrides], True, Groups(arguments.config_dir))
    if len(configs) > 1 or arguments.hydra_overrides:
        raise UsageError(
            "diagnose measures one configuration, on this machine: give each key one value, and no launcher."
        )
    if arguments.show:
        return show(configs)
    with Sweep(options) as sweep:
        sweep.warm_up()
        ladder = Ladder.of(configs[0], sweep)
        with recording(options, arguments) as folder:
            try:
                found = diagnose(ladder.climb(sweep, folder))
            except RungFailed as failure:
                finish(folder)
                log.error("%s", failure)
                return 1
    write_diagnosis(found, configs[0].loader.name, folder)
    finish(folder, "\n".join(in_words(found)))
    return 0
