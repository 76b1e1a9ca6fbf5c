"""The task that runs one leg of the resume audit. It shows how a loader resumes by its own means."""

import pickle
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from loaderbench.audit.resume import END, HEAD, LATER, Delivery
from loaderbench.loaders.registry import Custom
from loaderbench.timing.batches import joined_ids
from loaderbench.trial import opening
from loaderbench.trial.job import Outcome, TrialJob
from loaderbench.trial.rank import RankContext
from loaderbench.trial.resumable import ResumedByOwnState


def run(job: TrialJob, context: RankContext) -> Outcome:
    tested, leg, seen = opening.loader_under_test(job, context), job.leg, Delivery()
    assert leg is not None
    basic, began = tested.basic, time.monotonic()
    # Not every script seeds the global generators, so an order that is drawn from them must be in the state.
    opening.seed_rank(basic.seed + bool(leg.states), basic.rank)
    if isinstance(tested, opening.LibraryUnderTest):
        config = replace(job.config, bucketing=None)  # which is our code, and not the library's
        spec = opening.sharded(tested.spec, config)
        spec = spec if leg.decodes else replace(spec, work=spec.work.for_ids())
        loader = ResumedByOwnState.of_library(tested.adapter, spec, config, basic)
        reader = tested.reader(loader)
    else:
        own = Custom().open(basic)
        loader, reader = ResumedByOwnState.of_custom(own, job.config, basic, is_audited=True), tested.reader(own)
    context.cleanup.callback(loader.close)
    if leg.states:
        loader.load_state_dict(pickle.loads(leg.states[basic.rank if loader.state_is_per_rank else 0]))

    def epoch() -> Iterator[list[Any]]:
        for batch in loader:
            context.report_progress()
            seen.first_batch_s = seen.first_batch_s or time.monotonic() - began
            yield joined_ids([reader.read(batch)[1]]).tolist()

    if loader.epoch == 0:
        for ids in islice(epoch(), leg.most):
            seen.rest.append(ids)
            if len(seen.rest) in leg.saves:
                seen.states[len(seen.rest)] = pickle.dumps(loader.state_dict())
    if END in leg.saves:
        seen.states[END] = pickle.dumps(loader.state_dict())
    for ids in islice(epoch(), HEAD if leg.goes_on else 0):
        seen.following.append(ids)
        if len(seen.following) == leg.saves_later:
            seen.states[LATER] = pickle.dumps(loader.state_dict())
    return Outcome(returned=context.comm.all_gather(seen))
