"""What is settled about each configuration before the first trial: its data, its library, and how it is timed."""

import logging
import math
import os
import random
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Self

from loaderbench import user_code
from loaderbench.cores import usable_memory
from loaderbench.datasets import catalog
from loaderbench.datasets.cache import digest
from loaderbench.datasets.modality import Footprint, find_modality
from loaderbench.datasets.prepared import Prepared
from loaderbench.errors import Unavailable, Unsupported, UsageError
from loaderbench.formatting import byte_size
from loaderbench.loaders.setup.environments import Installation
from loaderbench.ranks.communicator import torchrun_size
from loaderbench.results.columns import CodedWarning
from loaderbench.results.grouping import PIXEL_OPTIMISATIONS, without, workload_of
from loaderbench.settings import Config
from loaderbench.storage.stores import Sources
from loaderbench.sweep import support
from loaderbench.sweep.support import adapter_of, dataset_forecast
from loaderbench.timing.protocols import Method, guessed_queue, too_little_data
from loaderbench.timing.window import Queue
from loaderbench.trial.job import Outcome, Samples, of_error

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Plan:
    config: Config
    samples: Samples | None  # None for a user's own loader
    method: Method
    _: KW_ONLY
    follows_others: bool = False  # it times whole epochs only because another candidate has no room for a window

    @property
    def workload(self) -> str:
        """Equal for the plans that will be compared: in a ranking, or to show what an optimisation gains."""
        return digest(without(workload_of(self.config.keys()), PIXEL_OPTIMISATIONS))

    @property
    def unit(self) -> str | None:
        return self.samples.unit if self.samples else self.config.loader.knobs.get("unit")

    @property
    def lacks_room(self) -> bool:
        """Whether an epoch is too short for the steady window that it asks for."""
        return self.method.wants_window and self.method.length < self.method.queue.epoch_batches

    def timed_by_epochs(self, warning: CodedWarning) -> Self:
        if not self.method.wants_window:
            return self
        method = replace(self.method, whole=True, warnings=(warning,))
        return replace(self, method=method, follows_others=not self.lacks_room)


@dataclass(frozen=True)
class RunnablePlan(_Plan):
    installation: Installation


@dataclass(frozen=True)
class RefusedPlan(_Plan):
    refusal: Outcome  # of each of its trials


Plan = RunnablePlan | RefusedPlan


@dataclass(frozen=True)
class Trial:
    command: str
    plan: Plan
    repeat: int
    id: str
    task: str
    round_id: str | None = None  # stored in the column `heat`
    raced: bool = False
    audits_resume: bool = False  # a `verify` that goes on to stop and restore the loader, in further processes


def sized_for_windows(configs: Sequence[Config]) -> list[Config]:
    """Generated data whose size was left open grows until every configuration has room for a steady window."""
    sizes: dict[str, int] = {}
    for config in configs:
        if not catalog.is_generated(config.dataset.name) or config.dataset.knobs["samples"] or config.filter != "none":
            continue
        usual = support.dataset_forecast(config)
        needed = _samples_for_window(config)
        if usual and needed > usual.samples and _method(config, None).wants_window:
            size = 5000 * math.ceil(needed * usual.documents_each / 5000)
            sizes[_data_of(config)] = max(sizes.get(_data_of(config), 0), size)
    for size in sizes.values():
        log.info("Generating %s samples, so that every configuration can be timed steadily", f"{size:,}")
    return [
        config.with_keys({"dataset.samples": size}) if (size := sizes.get(_data_of(config), 0)) else config
        for config in configs
    ]


def plan_all(configs: Sequence[Config], data_dir: Path, sources: Sources | None = None) -> list[Plan]:
    """Prepares each dataset once, also over calls that share `sources`. Bad data or a bad filter is refused here."""
    sources = sources or Sources(data_dir)
    plans: list[Plan] = []
    for config in configs:
        samples, manifest = None, None
        try:
            if support.reads_dataset(config):
                support.require_in_place(config)
                data = sources.prepare(config)
                samples, manifest = _samples(config, data), data.manifest
            support.require(config, manifest.schema if manifest else None, samples.origin if samples else None)
            support.require_optimisations(config, manifest)
            plans.append(RunnablePlan(config, samples, _method(config, samples), support.installation(config)))
        except (Unsupported, Unavailable) as error:
            plans.append(RefusedPlan(config, samples, _method(config, samples), of_error(error)))
    return plans


def timed_alike(plans: Sequence[Plan]) -> list[Plan]:
    """If one configuration has no room for a steady window, all that read the same samples time whole epochs."""
    short = [plan for plan in plans if isinstance(plan, RunnablePlan) and plan.lacks_room]
    reasons = {}
    for plan in sorted(short, key=lambda plan: _samples_for_window(plan.config)):  # the largest need stays
        assert plan.samples is not None
        what = "samples" if plan.config.filter == "none" else "samples that pass the filter"
        reasons[_reads(plan)] = too_little_data(plan.samples.per_epoch, _samples_for_window(plan.config), what)
    return [plan.timed_by_epochs(reasons[_reads(plan)]) if _reads(plan) in reasons else plan for plan in plans]


def in_rounds(command: str, plans: Sequence[Plan], repeats: int) -> list[Trial]:
    return [trial for repeat in range(repeats) for trial in one_round(command, plans, repeat)]


def one_round(command: str, plans: Sequence[Plan], repeat: int, raced: bool = False) -> list[Trial]:
    """Each configuration once, in seeded random order, so that the machine's drift favours none."""
    order = random.Random(f"{plans[0].config.seed}/{repeat}").sample(plans, len(plans))
    return paired([replace(trial_of(command, plan, repeat), raced=raced) for plan in order])


def paired(trials: Sequence[Trial]) -> list[Trial]:
    """Trials are paired within a round. Its id is new each time, so a resumed round is not paired with its start."""
    round_id = f"h{uuid.uuid4().hex[:8]}"  # the letter keeps a spreadsheet from reading a number
    return [replace(trial, round_id=round_id) for trial in trials]


def trial_of(command: str, plan: Plan, repeat: int) -> Trial:
    method = [plan.method.long_s] if plan.method.long_s else ["whole"] if plan.follows_others else []
    id = digest(command, repeat, _identity(plan) + method)
    return Trial(command, plan, repeat, id, f"loaderbench.trial.{command}:run")


def long_run_of(plan: Plan, seconds: float) -> Trial:
    return trial_of("run", replace(plan, method=replace(plan.method, long_s=seconds)), 0)


def _identity(plan: Plan) -> list[object]:
    config = plan.config
    references = (
        config.model.knobs.get("factory"),
        config.transform.knobs.get("factory"),
        config.loader.knobs.get("adapter"),
    )
    own_code = [user_code.source_hash(reference) for reference in references if reference]
    return [
        config.id,
        plan.samples and plan.samples.fingerprint,
        plan.installation.version if isinstance(plan, RunnablePlan) else None,
        own_code,
    ]


def _samples(config: Config, data: Prepared) -> Samples:
    manifest = data.manifest
    names = catalog.paper_classes(config.dataset.name) if config.filter == "paper" else config.filter
    classes = None if names == "none" else manifest.labels_named([names] if isinstance(names, str) else names)
    kept = len(manifest.select(classes))
    if not kept:
        raise UsageError(f"The filter keeps nothing: none of the {len(manifest):,} samples has {' or '.join(names)}.")
    modality = find_modality(manifest.schema.modality)
    modality.check(config, manifest)
    footprint = modality.footprint(config, manifest)
    nbytes = int(manifest.nbytes.sum())
    return Samples(data.folder, manifest.fingerprint, nbytes, footprint, classes, kept, modality.unit, manifest.origin)


def _queue(config: Config) -> Queue:
    if not support.reads_dataset(config):
        return guessed_queue(config.workers)
    adapter, knobs = support.adapter_of(config), config.loader.knobs
    depth = adapter.queue_depth(config.workers, config.pool * config.batch_size, knobs)
    depth = (depth + 1) * config.pool - 1  # with the rest of the pool that is being handed out
    buffer = math.ceil(adapter.shuffle_buffer(config.workers, knobs) / config.batch_size) if config.shuffle else 0
    return Queue(depth, config.pool * max(config.workers, 1), buffer=buffer)


def _method(config: Config, samples: Samples | None) -> Method:
    return Method(
        protocol=config.protocol.name,
        **config.protocol.knobs,
        queue=_queue(config),
        length=math.ceil(samples.per_epoch / (config.batch_size * config.ranks)) if samples else math.inf,
        once=config.cache == "cold" or config.storage.name != "local",
        cached_epoch=config.storage.name != "local" and config.phase == "train",
        whole=config.phase == "eval",  # its ranks do not keep in step, and a job waits for the whole pass
    )


def _samples_for_window(config: Config) -> int:
    return _queue(config).epoch_batches * config.batch_size * config.ranks


def _data_of(config: Config) -> str:
    """Packed or not, a text is the same data: the two are compared, so they get one size and one way of timing."""
    return digest(config.dataset.name, {**config.dataset.knobs, "packing": None}, config.split)


def _reads(plan: Plan) -> object:
    if "packing" in plan.config.dataset.knobs:
        return _data_of(plan.config)
    return plan.samples and (plan.samples.fingerprint, plan.samples.classes)


def require_memory(configs: Iterable[Config]) -> None:
    """Refuse batches that cannot fit in memory, where that is known before any data is prepared."""
    memory = usable_memory()
    for config in configs:
        if config.filter == "none" and (data := dataset_forecast(config)):
            modality = catalog.modality_of(config.dataset.name)
            if modality and (excess := _excess(config, data.samples, modality.footprint(config, None), memory)):
                raise UsageError(excess)


def lack_of_memory(plan: Plan) -> Outcome | None:
    """Ask it on the host that runs the trial: a launcher's jobs have other limits than the host that submits them."""
    data = plan.samples
    excess = data and _excess(plan.config, data.per_epoch, data.footprint, usable_memory())
    return Outcome("unavailable", excess, cause="out_of_memory") if excess else None


def _excess(config: Config, samples: int, each: Footprint | None, memory: int) -> str | None:
    if each is None:
        return None
    share = math.ceil(samples / config.ranks)
    batch_size = min(config.batch_size, share)
    depth = adapter_of(config).queue_depth(config.workers, config.batch_size, config.loader.knobs)
    # Collating holds a batch twice, as samples and stacked. What a queue holds beyond that may never be needed.
    held = max(2, min(depth, 2 * config.workers, 2 * (share // batch_size)))
    held = min(held * config.pool, max(held, 2 * (share // batch_size)))
    held *= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if torchrun_size() else config.ranks
    batch_bytes = batch_size * each.nbytes
    if held * batch_bytes <= memory:
        return None
    return (
        f"A batch of {batch_size:,} {each.samples} takes {byte_size(batch_bytes)}, and "
        f"{config.loader.name} would hold {held} at once, but this job is limited to {byte_size(memory)} of memory: "
        f"lower batch_size{', workers' if config.workers > 1 else ''} or {each.key}."
    )
