"""What is settled about each configuration before the first trial: its data, its library, and how it is timed."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from loaderbench.datasets import catalog, factory
from loaderbench.datasets.cache import digest
from loaderbench.datasets.errors import Unavailable, Unsupported, UsageError
from loaderbench.datasets.prepared import Prepared
from loaderbench.loaders.setup.environments import Installation
from loaderbench.settings import Config
from loaderbench.sweep import support
from loaderbench.timing.method import Method, guessed_queue
from loaderbench.timing.window import Queue
from loaderbench.trial import causes
from loaderbench.trial.job import Outcome, Samples


@dataclass(frozen=True)
class Plan:
    config: Config
    samples: Samples | None  # None for a user's own loader
    method: Method
    installation: Installation | None
    refusal: Outcome | None  # why it cannot run


@dataclass(frozen=True)
class Trial:
    command: str
    plan: Plan
    repeat: int
    id: str
    task: str


def plan_all(configs: Sequence[Config], data_dir: Path) -> list[Plan]:
    """Prepares each dataset once. Whatever is wrong with the data or a filter is refused here."""
    prepared: dict[str, Prepared] = {}
    plans = []
    for config in configs:
        samples, task = None, None
        if config.loader.name != "custom":
            key = digest(config.dataset.name, config.dataset.knobs, config.split)
            if key not in prepared:
                prepared[key] = catalog.prepare(config.dataset.name, config.dataset.knobs, config.split, data_dir)
            samples, task = _samples(config, prepared[key]), prepared[key].manifest.task
            _check_task(config, task)
        try:
            support.require(config, task)
            installation, refusal = support.installation(config), None
        except (Unsupported, Unavailable) as error:
            installation, refusal = None, causes.of_error(error)
        plans.append(Plan(config, samples, _method(config, samples), installation, refusal))
    return _timed_alike(plans)


def in_rounds(command: str, plans: Sequence[Plan], repeats: int) -> list[Trial]:
    """Each configuration once a round, in seeded random order, so that the machine's drift favours none."""
    rounds = (random.Random(f"{plans[0].config.seed}/{repeat}").sample(plans, len(plans)) for repeat in range(repeats))
    return [trial_of(command, plan, repeat) for repeat, order in enumerate(rounds) for plan in order]


def trial_of(command: str, plan: Plan, repeat: int) -> Trial:
    return Trial(command, plan, repeat, digest(command, repeat, _identity(plan)), f"loaderbench.trial.{command}:run")


def _identity(plan: Plan) -> list[object]:
    config = plan.config
    references = (
        config.model.knobs.get("factory"),
        config.transform.knobs.get("factory"),
        config.loader.knobs.get("adapter"),
    )
    own_code = [factory.source_hash(reference) for reference in references if reference]
    return [
        config.id,
        plan.samples and plan.samples.fingerprint,
        plan.installation and plan.installation.version,
        own_code,
    ]


def _samples(config: Config, data: Prepared) -> Samples:
    manifest = data.manifest
    names = catalog.paper_classes(config.dataset.name) if config.filter == "paper" else config.filter
    classes = None if names == "none" else manifest.labels_named([names] if isinstance(names, str) else names)
    kept = len(manifest.select(classes))
    if not kept:
        raise UsageError(f"The filter keeps nothing: none of the {len(manifest):,} images shows {' or '.join(names)}.")
    size = catalog.image_size(config.dataset.name, config.dataset.knobs, manifest)
    return Samples(data.folder, manifest.fingerprint, int(manifest.nbytes.sum()), size, classes, kept)


def _check_task(config: Config, task: str) -> None:
    needs = {
        "model=resnet18": "classification",
        "model=fasterrcnn": "detection",
        "transform=imagenet": "classification",
    }
    for choice in (f"model={config.model.name}", f"transform={config.transform.name}"):
        if needs.get(choice, task) != task:
            raise UsageError(f"{choice} is for {needs[choice]}, and dataset={config.dataset.name} is for {task}.")


def _method(config: Config, samples: Samples | None) -> Method:
    queue, length = guessed_queue(config.workers), math.inf
    if samples:
        adapter, knobs = support.adapter_of(config), config.loader.knobs
        depth = adapter.queue_depth(config.workers, config.batch_size, knobs)
        buffer = math.ceil(adapter.shuffle_buffer(config.workers, knobs) / config.batch_size) if config.shuffle else 0
        queue = Queue(depth, max(config.workers, 1), buffer=buffer)
        length = math.ceil(samples.per_epoch / (config.batch_size * config.ranks))
    return Method(
        protocol=config.protocol.name,
        **config.protocol.knobs,
        queue=queue,
        length=length,
        once=config.cache == "cold" or config.storage.name != "local",
        whole=config.phase == "eval",  # its ranks do not keep in step, and a pass is what one waits for
    )


def _timed_alike(plans: list[Plan]) -> list[Plan]:
    """If one configuration has no room for a steady window, all that read the same samples time whole epochs."""
    tightest: dict[object, tuple[int, int]] = defaultdict(lambda: (1, 0))
    for plan in plans:
        if plan.samples and not plan.refusal and plan.method.protocol == "steady" and not plan.method.whole:
            pair = int(plan.method.length), plan.method.queue.epoch_batches
            tightest[_reads(plan)] = max(tightest[_reads(plan)], pair, key=lambda pair: pair[1] / pair[0])
    return [replace(plan, method=plan.method.for_batches(*tightest[_reads(plan)])) for plan in plans]


def _reads(plan: Plan) -> object:
    return plan.samples and (plan.samples.fingerprint, plan.samples.classes)
