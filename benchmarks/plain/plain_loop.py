"""A task for the fork server: a library's plain loop, timed by a bare `for`, in the same surroundings as a trial."""

import importlib
import itertools
from pathlib import Path

from loaderbench.loaders.adapter import Spec
from loaderbench.trial import opening
from loaderbench.trial.job import Outcome, TrialJob
from loaderbench.trial.rank import RankContext, trial_clock


def run(job: TrialJob, context: RankContext) -> Outcome:
    assert job.data is not None
    config, location = job.config, job.data.location
    recipe = importlib.import_module(f"plain_{config.loader.name}")
    make = recipe.stream if config.loader.knobs.get("streaming") else recipe.make
    folder = location.root if location.s3 else Path(location.root)
    side = (
        opening.loader_spec(config, job.data, Spec(batch_size=1, workers=0), context.scratch)
        .of_images()
        .work.size.width
    )
    batches = make(folder, config.batch_size, config.workers, side, context.scratch)
    clock, epochs = trial_clock(context.heartbeat), (sum(map(len, batches(epoch))) for epoch in itertools.count())
    next(epochs)
    context.report_warm()
    began, samples = clock(), 0
    while (seconds := clock() - began) < job.method.seconds:
        samples += next(epochs)
    return Outcome(metrics={"samples": samples, "samples_per_s": samples / seconds})
