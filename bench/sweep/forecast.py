"""What a run says before it starts: the data that it prepares, how long it takes, and what would spoil its timing."""

import logging
import math
from collections.abc import Sequence

from loaderbench.cores import others_share, usable_cores
from loaderbench.datasets import catalog
from loaderbench.datasets.cache import digest
from loaderbench.datasets.modality import find_modality
from loaderbench.datasets.sources.source import Forecast
from loaderbench.formatting import byte_size, counted, duration, percent
from loaderbench.loaders.adapter import PLAIN_FILES
from loaderbench.ranks.communicator import torchrun_size
from loaderbench.results.grouping import group
from loaderbench.settings import BUDGET_S, Config, RunOptions
from loaderbench.storage.settings import read_shape
from loaderbench.sweep.plan import Plan, RunnablePlan
from loaderbench.sweep.race import rounds_within
from loaderbench.sweep.support import adapter_of, dataset_forecast

log = logging.getLogger(__name__)

_TRIAL_S = 0.5  # to start and end one
_GPU_STEP_S = 0.05
_BUSY = 0.2  # of the cores, taken by other programs
_LOOK_S = 0.3  # at the host's load, while the fork server is still importing torch


def announce_data(configs: Sequence[Config]) -> None:
    """Before the data is prepared: the disk that it takes, where that is known."""
    copies = {}
    for config in configs:
        if not (size := dataset_forecast(config)):
            return
        data = digest(config.dataset.name, config.dataset.knobs, config.split)
        for format in (PLAIN_FILES, adapter_of(config).format):
            copies[data, format, "local"] = size.nbytes
        copies[data, format, config.storage.name] = size.nbytes
        copies[data, "download", "local"] = size.download
    log.info("The prepared data takes about %s, and is kept for later runs.", byte_size(sum(copies.values())))


def announce_run(stages: Sequence[tuple[Sequence[Plan], RunOptions]], on_this_host: bool = True) -> None:
    """Before the first trial. `stages` are the sweeps that run one after another."""
    log.info("%s", forecast(stages))
    warn_of_conditions([plan for plans, _ in stages for plan in plans], on_this_host)


def warn_of_conditions(plans: Sequence[Plan], on_this_host: bool = True) -> None:
    """Say if there is too little data, or other programs are using the host."""
    for text in dict.fromkeys(warning.text for plan in plans for warning in plan.method.warnings):
        log.warning("%s", text)
    is_alone = (torchrun_size() or 1) == 1  # torchrun's other ranks would count as other programs
    if on_this_host and is_alone and (share := others_share(_LOOK_S)) > _BUSY:
        log.warning(
            "Other programs are using %s of this host's CPU, so speeds will be lower and less certain, and the run "
            "may take longer: close them if you can.",
            percent(share),
        )


def forecast(stages: Sequence[tuple[Sequence[Plan], RunOptions]]) -> str:
    """How long the trials take, in a sentence or two."""
    (plans, options), every = stages[0], [plan for plans, _ in stages for plan in plans]
    first, *later = (_sweep_s(*stage) for stage in stages)
    is_known = all(_sample_costs(plan) for plan in every if isinstance(plan, RunnablePlan))
    configurations, time = counted(len(plans), "configuration"), duration(max(first, 1))
    if not options.repeats:
        text = f"Racing {configurations} for up to about {time}"
    elif options.budget_s:
        text = f"Up to {counted(options.repeats, 'round')} of {configurations}: roughly {time}"
    else:
        text = f"{counted(len(plans) * options.repeats, 'trial')}: roughly {time}"
    if later:
        text += f", then {len(every) - len(plans)} more configurations: about {duration(first + sum(later))} in all"
    text += "." if is_known else ", or longer if the loader or the model is slow."
    could_race = plans[1:] and (options.repeats or 0) > 1 and not options.budget_s
    return f"{text} repeats=auto would stop as soon as there is a verdict." if could_race else text


def _sweep_s(plans: Sequence[Plan], options: RunOptions) -> float:
    """The fewest rounds and the long runs take place whatever the budget."""
    runnable = [plan for plan in plans if isinstance(plan, RunnablePlan)]
    rounds = rounds_within(options, BUDGET_S * len(plans))
    round_s, long_s = sum(map(_trial_s, runnable)), 0.0
    if options.repeats != 1 and options.confirm_s:
        for candidates in group(runnable, lambda plan: plan.workload).values():
            long_s += sum(_long_run_s(plan, options.confirm_s) for plan in candidates[:2])
    least, most = (count * round_s + long_s for count in (min(rounds.fewest, rounds.most), rounds.most))
    return max(least, min(rounds.budget_s, most))


def _trial_s(plan: Plan) -> float:
    method, queue, step_s = plan.method, plan.method.queue, _step_s(plan)
    epoch_s = step_s * method.length if method.length < math.inf else 0.0
    if method.protocol == "cutoff":
        return _TRIAL_S + step_s * method.batches
    if method.protocol == "epochs":
        return _TRIAL_S + epoch_s * method.epochs
    if method.whole and method.once:
        return _TRIAL_S + epoch_s * (2 if method.cached_epoch else 1)
    if method.whole:
        return _TRIAL_S + 1.5 * epoch_s + max(epoch_s / 2, method.seconds)  # warm-up, and the last epoch's overrun
    warm_up_s = max(method.window_span[0], step_s * (queue.warm_up_steps + queue.buffer))
    return _TRIAL_S + warm_up_s + max(1.2 * method.seconds, step_s * queue.window_steps)


def _long_run_s(plan: Plan, confirm_s: float) -> float:
    """Nothing where the trials themselves span two epochs, or time whole ones."""
    method = plan.method
    two_epochs_s = 2 * _step_s(plan) * method.length if method.length < math.inf else math.inf
    if method.whole or method.protocol == "epochs" or two_epochs_s < method.seconds:
        return 0.0
    return _TRIAL_S + min(confirm_s, two_epochs_s)


def _step_s(plan: Plan) -> float:
    """From one batch to the next. What is unknown counts as nothing."""
    config, cores = plan.config, usable_cores()
    sample_bytes, load_s, train_s = _sample_costs(plan) or (0.0, 0.0, 0.0)
    workers = max(config.workers, 1)
    sample_s = load_s * config.ranks / min(workers * config.ranks, cores)
    if shape := read_shape(config.network):
        trips = adapter_of(config).format == PLAIN_FILES
        sample_s += trips * shape.rtt_ms / 1000 / workers + (8e-6 * sample_bytes / shape.mbps if shape.mbps else 0)
    if config.model.name in ("none", "emulated"):
        model_s = float(config.model.knobs.get("step_ms", 0)) / 1000
    else:
        model_s = _GPU_STEP_S if config.gpus else train_s * config.batch_size * config.ranks / cores
    return max(sample_s * config.batch_size, model_s)


def _sample_costs(plan: Plan) -> tuple[float, float, float] | None:
    """A sample's bytes, and roughly the seconds that a core takes to load it and to train on it."""
    config, samples = plan.config, plan.samples
    if samples is None or config.model.name == "custom":
        return None
    size = dataset_forecast(config)
    # The cost of loading an image follows from its bytes, so it is known for the user's own too.
    if not size and samples.unit == "images" and config.filter == "none" and config.model.name in ("none", "emulated"):
        size = Forecast(samples.per_epoch, samples.nbytes, extent=0)
    if not size:
        return None
    modality = catalog.modality_of(config.dataset.name) or find_modality("image")
    return size.nbytes / size.samples, *modality.costs(config, size)
