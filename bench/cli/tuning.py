"""What `tune`, and `run` with `hydra/sweeper=nes`, do with their arguments."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from loaderbench.cli.keys import NES, Arguments
from loaderbench.cli.sweeping import finish, launcher_for, recording, require_one_process, show
from loaderbench.config.groups import Groups
from loaderbench.config.overrides import parse
from loaderbench.config.schema import checked
from loaderbench.diagnose.ablation import Ablation, StageFailed
from loaderbench.diagnose.output import feeding_in_words
from loaderbench.errors import UsageError, unknown
from loaderbench.results.folder import ResultFolder
from loaderbench.settings import Config
from loaderbench.sweep.forecast import warn_of_conditions
from loaderbench.sweep.plan import require_memory
from loaderbench.sweep.sweep import Sweep
from loaderbench.tune.output import write_verdict
from loaderbench.tune.space import read_axes, read_baseline
from loaderbench.tune.tuning import Budget, Tuning

_BUDGET = ("tune.", "hydra.sweeper.")
_BASELINE = "tune.baseline."
_FEEDING_S = 20.0  # for measuring the winner's cores per accelerator


def tune(arguments: Arguments) -> int:
    require_one_process("tune")
    groups = arguments.groups
    own = [key.replace(_BASELINE, "", 1) for key in arguments.overrides if key.lstrip("+").startswith(_BASELINE)]
    typed = [key for key in arguments.overrides if not key.lstrip("+").startswith(_BASELINE)]
    budget = _budget([key for key in typed + arguments.hydra_overrides if key.startswith(_BUDGET)], groups)
    overrides = ["repeats=auto", *(key for key in typed if not key.startswith(_BUDGET))]
    launcher = launcher_for([key for key in arguments.hydra_overrides if not key.startswith((*_BUDGET, NES))], groups)
    if not any(key.startswith(("protocol=", "repeats=")) for key in typed):
        groups.race_window_s = 0.5  # a search has many settings to try, and needs each only roughly
    axes, options = read_axes(overrides, groups, budget.pipeline)
    baseline = read_baseline(overrides, own, list(axes), groups, budget.pipeline) if own else None
    if budget.trials < len(axes):
        raise UsageError(f"tune.trials={budget.trials} is fewer than one for each of the {len(axes)} loaders.")
    if arguments.show:
        return show([own.defaults for own in axes.values()], options, arguments)
    with Sweep(options) as sweep:
        if launcher is None:
            require_memory(own.defaults for own in axes.values())
            sweep.warm_up()
        tuning = Tuning(axes, budget, sweep, baseline, parse(overrides, True, groups.options))
        warn_of_conditions([tuning.baseline_plan], on_this_host=launcher is None)
        with recording(options, arguments) as folder:
            tuned = tuning.run(folder, launcher)
            further = _feeding(tuned.winner, sweep, folder) if tuned.winner and launcher is None else []
    write_verdict(tuned, tuning.counts, folder, options.data_dir, further)
    finish(folder, has_section=True)
    return 0 if tuned.winner else 1


def _feeding(winner: Config, sweep: Sweep, folder: ResultFolder) -> list[str]:
    if winner.model.name == "none" and not sweep.options.demand:
        return []
    ablation = Ablation(winner, sweep, only=("loader", "step"))
    try:  # in a folder apart, since the loader without its model is no setting of the search
        ablation.measure_rounds(ResultFolder(folder.path / "winner"), _FEEDING_S)
    except StageFailed as failure:
        return [f"The cores that an accelerator needs are unknown. {failure}"]
    return [feeding_in_words(feeding)] if (feeding := ablation.feeding()) else []


def _budget(overrides: Sequence[str], groups: Groups) -> Budget:
    defaults, values = asdict(Budget()), dict[str, Any]()
    for key, (value,) in parse(overrides, False, groups.options).items():
        name = key.rpartition(".")[2]
        if name not in defaults:
            raise unknown("key", key, (key.removesuffix(name) + other for other in defaults))
        values[name] = checked(key, value, 0.0 if defaults[name] is None else defaults[name])
    if values.get("shuffle_quality", 0) > 1:
        raise UsageError("tune.shuffle_quality is between 0, for stored order, and 1, for a true permutation.")
    if "minutes" in values:
        values.setdefault("trials", 10_000)
    return Budget(**values)
