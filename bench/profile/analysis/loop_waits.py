"""The training loop's own waits, where a thread, a wrapper or a generator stands between it and any meter."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

from loaderbench.profile.fields import LOOP, LoaderProfile, TimelineSpan
from loaderbench.profile.recorder.channel import LoaderFacts, Role
from loaderbench.profile.session.collector import Session
from loaderbench.profile.session.samples import FEWEST_SAMPLES, Samples

_LEAST_WRAPPER_SHARE = 0.03  # below it, a meter's exact figure is better than one with a sampled part
_DEVICE_BOUND = 0.2  # of the host's time. If it waits so long for the GPU, its other work probably overlaps the GPU's


def loop_of(facts: LoaderFacts, session: Session) -> Samples | None:
    """The loop that trains on this loader's batches, if enough of it was sampled."""
    loop = session.samples.loops.get(facts.pid)
    return loop if loop and loop.has_loop and (facts.trains or (facts.in_background and facts.grad_enabled)) else None


def is_host_bound(loop: Samples) -> bool:
    """Whether the host's work in this loop holds up training."""
    return loop.has_loop and loop.loop_share(Role.DEVICE) < _DEVICE_BOUND


def add_unmetered_loaders(session: Session) -> None:
    """A loop that waits for its batches, and trains on no known loader, gets one at the line where it waits."""
    metered = {each.facts.pid for each in session.recordings.values() if loop_of(each.facts, session)}
    for pid, loop in session.samples.loops.items():
        if pid not in metered and loop.has_loop and loop.count(Role.WAIT) >= FEWEST_SAMPLES / 2:
            places: Counter[str] = Counter()
            for site, (_, count) in loop.sites.items():
                places[site.fetched_at] += count * (site.role == Role.WAIT)
            facts = LoaderFacts(
                places.most_common(1)[0][0], 0, LOOP, pid, loop.loop.rank, grad_enabled=True, trains=True
            )
            session.add_loop_loader(facts, loop.loop.passes)


def as_in_loop(loader: LoaderProfile, facts: LoaderFacts, loop: Samples, began: float) -> LoaderProfile:
    """The loader's figures with the loop's waits. `began` is the command's start."""
    if facts.in_background or facts.kind == LOOP:
        return _sampled(loader, loop, began)
    share = loop.loop_share(Role.WAIT)
    is_notable = share >= _LEAST_WRAPPER_SHARE and loop.count(Role.WAIT) >= FEWEST_SAMPLES and is_host_bound(loop)
    if not (is_notable and loader.step_ms and loader.batches_per_s):
        return loader
    # The meter has counted the work of a wrapper around it as a part of the step.
    part = min(1.0, 1000 * share / loader.batches_per_s / loader.step_ms)
    return replace(
        loader,
        wait_share=(loader.wait_share or 0) + part * loader.step_ms * loader.batches_per_s / 1000,
        step_ms=(1 - part) * loader.step_ms,
        wait_p50_ms=None,
        wait_p99_ms=None,
        wait_max_ms=None,
        timeline=[
            it._replace(wait_s=it.wait_s + part * it.step_s, step_s=(1 - part) * it.step_s) for it in loader.timeline
        ],
    )


def _sampled(loader: LoaderProfile, loop: Samples, began: float) -> LoaderProfile:
    times, timeline = loop.loop, []
    for (earlier, waited_s), (later, then_waited_s) in pairwise(times.marks):
        wait_s = min(then_waited_s - waited_s, later - earlier)
        timeline.append(TimelineSpan(earlier - began, later - began, wait_s, later - earlier - wait_s))
    # A thread that reads far ahead is quicker than the loop, and a batch may have several backward passes.
    steps_per_s = times.steps / (times.ended - times.marks[0][0])
    batches_per_s = min(steps_per_s, loader.batches_per_s or steps_per_s)
    wait_share, pause_share = loop.loop_share(Role.WAIT, Role.METERED), loop.loop_share(Role.PAUSE)
    samples = None if loader.kind == LOOP else loader.samples
    return replace(
        loader,
        is_sampled=True,
        untimed_device="cuda" if times.on_gpu else loader.untimed_device,
        samples=samples,
        samples_per_s=samples and batches_per_s * samples / loader.batches,
        batches_per_s=batches_per_s,
        wait_share=wait_share,
        start_share=None,
        pause_share=pause_share,
        step_ms=1000 * max(0.0, 1 - wait_share - pause_share) / batches_per_s,
        epoch_starts_s=[],
        wait_p50_ms=None,
        wait_p99_ms=None,
        wait_max_ms=None,
        timeline=timeline,
    )
