"""The conformance suite's task that stops `open_loader`'s loader twice within an epoch, and audits the ids."""

from collections import Counter
from contextlib import ExitStack
from itertools import islice

from loaderbench.api.open_loader import TrainingLoader, open_staged
from loaderbench.trial import opening
from loaderbench.trial.job import Outcome, TrialJob
from loaderbench.trial.rank import RankContext

_STEPS = 2  # between restarts


def run(job: TrialJob, context: RankContext) -> Outcome:
    assert job.data is not None
    tested, comm = opening.LibraryUnderTest(job, job.data, context), context.comm

    def read(loader: TrainingLoader, steps: int | None = None) -> list[list[int]]:
        context.report_progress()
        return [batch["id"].tolist() for batch in islice(loader, steps)]

    with open_staged(job.config, job.data, tested.basic, ExitStack()) as loader:
        restarted = read(loader, _STEPS)
        state = comm.broadcast(loader.state_dict())  # rank 0's must serve all
    with open_staged(job.config, job.data, tested.basic, ExitStack()) as loader:
        loader.load_state_dict(state)
        restarted += read(loader, _STEPS)
        loader.load_state_dict(comm.broadcast(loader.state_dict()))
        restarted += read(loader)
        following = read(loader)

    due, problems = Counter(tested.spec.ids().tolist()), []
    padding = tested.adapter.evening_out(opening.pooled(tested.spec, job.config))[1]
    for name, batches, may_repeat in (("restarted", restarted, 0), ("following", following, padding)):
        ranks = comm.all_gather(batches)
        had = Counter(id for own in ranks for batch in own for id in batch)
        lost, repeated = (due - had).total(), (had - due).total()
        if lost >= comm.size or repeated > may_repeat:  # too few for one more step on every rank are dropped
            problems.append(f"The {name} epoch lost {lost} and repeated {repeated} samples.")
        if len(set(map(len, ranks))) > 1:
            problems.append(f"In the {name} epoch the ranks took different numbers of steps.")
    if job.config.shuffle and all(comm.all_gather(restarted[:_STEPS] == following[:_STEPS])):
        problems.append("The following epoch began as the restarted one did, with shuffle=true.")
    return Outcome("invalid" if problems else "ok", " ".join(problems))
