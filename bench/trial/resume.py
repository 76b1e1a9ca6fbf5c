"""The task that runs one leg of the resume audit, through the code that `open_loader` trains with."""

import pickle
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

from loaderbench.audit.resume import END, HEAD, LATER, Seen
from loaderbench.loaders.registry import Custom
from loaderbench.timing.batches import joined_ids
from loaderbench.trial import opening
from loaderbench.trial.job import Outcome, TrialJob
from loaderbench.trial.resumable import Resumable
from loaderbench.trial.supervisor import RankContext
from loaderbench.trial.under_test import Library, loader_under_test


def run(job: TrialJob, context: RankContext) -> Outcome:
    tested, leg, seen = loader_under_test(job, context), job.leg, Seen()
    assert leg is not None
    basic, began = tested.basic, time.monotonic()
    # Not every script seeds the global generators, so an order that is drawn from them must be in the state.
    opening.seed_rank(basic.seed + bool(leg.states), basic.rank)
    if isinstance(tested, Library):
        loader = Resumable.of_library(tested.adapter, opening.sharded(tested.spec, job.config), job.config, basic)
        reader = tested.reader(loader)
    else:
        own = Custom().open(basic)
        loader, reader = Resumable.of_custom(own, job.config, basic), tested.reader(own)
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
