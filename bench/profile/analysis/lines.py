"""From the sampled stacks to a loader's slow lines and stages, the step's lines, and the loop's functions."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from loaderbench.profile.analysis import source
from loaderbench.profile.fields import LoopFunction, SlowLine
from loaderbench.profile.recorder.channel import BLOCKING_CALLS, COLLATING, READING, Kind, LoaderFacts, Role, Site, Skid
from loaderbench.profile.session.collector import LoaderRecording, Session
from loaderbench.profile.session.samples import FEWEST_SAMPLES, Samples, Seconds

_MOST_LINES, _LEAST_SHARE, _CONTEXT = 10, 0.01, 3
_TRACED_LESS = 1.1  # tracing slows the other lines, and so lowers an operator's share
_LEAST_OWN_WORK = 0.03  # of the loop's time, from which work in its own thread counts beside that of the workers


def loading_seconds(recording: LoaderRecording, session: Session, in_loop: Samples | None) -> Seconds:
    """Where one loader's batches are made.

    Args:
        recording: The loader's.
        session: What was gathered.
        in_loop: For the training loader, the samples of its loop, which may do more for a batch than ask for it.
    """
    facts, own = recording.facts, session.samples.of_loader(recording.key)
    producers = session.samples.producers(facts.pid, recording.key)
    fetched = _fetched(recording, own)
    in_next = own.seconds(Role.NEXT) if fetched or own.count(Role.NEXT) >= FEWEST_SAMPLES else {}
    waits_for_thread = sum(spent for site, spent in in_next.items() if site.is_handover) > sum(fetched.values()) / 10
    if facts.settings and not (facts.settings["num_workers"] or (facts.has_own_iter and waits_for_thread)):
        seconds = _joined(fetched, in_next)
    else:
        elsewhere = fetched or _joined(producers, *_read_in_background(recording, session))
        seconds = _as_waited_for(in_next, elsewhere, recording.totals.wait_s + recording.totals.step_s)
    if facts.in_background:  # that thread may work on each batch before it hands it on
        seconds = _joined(seconds, _working(producers)) if fetched else seconds
    if in_loop and in_loop.count(Role.WAIT) >= FEWEST_SAMPLES:
        waits = _joined(in_loop.seconds(Role.WAIT), in_loop.seconds(Role.METERED))
        seconds = _as_waited_for(waits, seconds, in_loop.loop_s)
    return seconds


def _fetched(recording: LoaderRecording, own: Samples) -> Seconds:
    """The samples in torch's fetcher, with their two known biases removed."""
    roles = [Role.FETCH] if own.count(Role.FETCH) >= FEWEST_SAMPLES else [Role.FETCH, Role.FIRST_FETCH]
    if own.count(*roles) < FEWEST_SAMPLES:
        return {}
    seconds, (cpu, queued) = _with_clear_kinds(own.seconds(*roles)), recording.load_shares()
    sampled = _share(seconds, lambda site: site.kind == Kind.CPU)
    # The sampler gets the GIL, and on busy cores its turn, sooner where the worker goes to sleep. The worker's own
    # clocks are exact, and give the shares that it would have on a core of its own.
    if cpu and 0 < sampled < 1:
        exact = cpu / (1 - (queued or 0))
        factors = [min(2.0, max(0.5, ratio)) for ratio in ((1 - exact) / (1 - sampled), exact / sampled)]
        seconds = {site: spent * factors[site.kind == Kind.CPU] for site, spent in seconds.items()}
    return _without_skid(seconds, [trace for times in recording.load_times().values() for trace in times.skids])


def _with_clear_kinds(seconds: Seconds) -> Seconds:
    """Corrects the rarer kind at a site, since the kernel's state of a thread is read a moment after its stack.

    A thread that goes to sleep or has just woken up also looks like a running one, for as long as it lacks a core.
    """

    def kind(site: Site) -> Kind:
        cpu_s, waited_s = (seconds.get(site._replace(kind=each), 0) for each in (Kind.CPU, Kind.WAITING))
        if site.is_handover or site.leaf.rpartition(".")[2] in BLOCKING_CALLS:
            return Kind.WAITING if waited_s >= cpu_s / 3 else site.kind
        return Kind.CPU if seconds[site] < cpu_s / 4 else site.kind

    return _joined(*({site._replace(kind=kind(site)): spent} for site, spent in seconds.items()))


def _without_skid(seconds: Seconds, traces: Sequence[Sequence[Skid]]) -> Seconds:
    """Gives an operator back the samples that landed after it, if most traced batches showed it."""
    shares = defaultdict(list)
    for trace in traces:
        for skid in map(Skid._make, trace):
            shares[skid._replace(share=0)].append(skid.share)
    cpu_s = sum(spent for site, spent in seconds.items() if site.kind == Kind.CPU)
    for skid, seen in shares.items():
        operator = Site(Role.FETCH, "", skid.file, skid.line, skid.function)
        at_line = sum(spent for site, spent in seconds.items() if site._replace(stage="") == operator)
        landed = {
            site: spent
            for site, spent in seconds.items()
            if site.kind == Kind.CPU and (site.file, site.line) == (skid.landing_file, skid.landing_line)
        }
        traced_s = _TRACED_LESS * cpu_s * sum(seen) / len(seen)
        # An operator that frees the GIL, as NumPy's do, has been sampled at its own line.
        if 2 * len(seen) > len(traces) and at_line < traced_s / 2 and landed:
            part = min(1.0, traced_s / sum(landed.values()))
            moved = {operator._replace(stage=max(landed, key=landed.__getitem__).stage): part * sum(landed.values())}
            seconds = _joined(seconds | {site: spent * (1 - part) for site, spent in landed.items()}, moved)
    return seconds


def _read_in_background(recording: LoaderRecording, session: Session) -> list[Seconds]:
    """The loading of the loaders that another thread reads on this one's behalf."""
    facts = recording.facts
    others = [it for it in session.recordings.values() if it.facts.pid == facts.pid and it.facts.in_background]
    return [] if facts.in_background else [loading_seconds(each, session, None) for each in others]


def _as_waited_for(here: Seconds, elsewhere: Seconds, elapsed_s: float) -> Seconds:
    """Joins a thread's own work on the batches with the work that it waits for, which counts as long as that wait."""
    own, elsewhere = _working(here), _working(elsewhere) or elsewhere
    if not elsewhere:
        is_seen = _share(here, lambda site: bool(site.file) and not (site.is_handover and _is_installed(site))) > 0.5
        return here if is_seen else {}
    own = {site: spent for site, spent in own.items() if site.file and not _is_installed(site)}
    if sum(own.values()) <= _LEAST_OWN_WORK * elapsed_s:
        return elsewhere
    factor = (sum(here.values()) - sum(own.values())) / sum(elsewhere.values())
    return _joined(own, {site: factor * spent for site, spent in elsewhere.items()})


def _is_installed(site: Site) -> bool:
    return "-packages" in site.file


def _working(seconds: Seconds) -> Seconds:
    """Without the waits for other threads and processes. Within a fetch, those are the loading itself."""
    in_fetch = (Role.FETCH, Role.FIRST_FETCH)
    return {site: spent for site, spent in seconds.items() if not site.is_handover or site.role in in_fetch}


def _joined(*tables: Seconds) -> Seconds:
    joined: Seconds = defaultdict(float)
    for table in tables:
        for site, spent in table.items():
            joined[site] += spent
    return dict(joined)


def _share(seconds: Seconds, is_counted: Callable[[Site], bool]) -> float:
    return sum(spent for site, spent in seconds.items() if is_counted(site)) / (sum(seconds.values()) or 1)


def _totals(seconds: Seconds, name_of: Callable[[Site], str]) -> dict[str, float]:
    """The shares of the names, the largest first."""
    totals: dict[str, float] = defaultdict(float)
    for site, spent in seconds.items():
        totals[name_of(site)] += spent / (sum(seconds.values()) or 1)
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def stages(seconds: Seconds, transforms: Iterable[str]) -> dict[str, float]:
    """The shares of the loading time. A transform that was too quick to be sampled has a share of 0."""
    shares = _totals(seconds, lambda site: site.stage or READING) or {READING: 1.0}
    return shares | {name: 0.0 for name in (*transforms, COLLATING) if name not in shares}


def loader_lines(seconds: Seconds, facts: LoaderFacts, dataset: str | None) -> list[SlowLine]:
    """`dataset` is the name of its class, if that is known."""
    file, _, line = facts.created_at.rpartition(":")
    own_files = [str(Path(file).absolute()), *facts.own_files]

    @cache
    def constructed_at(class_name: str) -> tuple[str, int, str] | None:
        return source.place_of(class_name, own_files)

    def place(site: Site) -> tuple[str, int, str]:
        # torchvision's own lines would tell the user nothing, and torch's run for the loader as a whole.
        if "/torchvision/" in site.file and (name := dataset if site.stage == READING else site.stage):
            return constructed_at(name) or (site.file, site.line, site.function)
        if not site.file and site.stage not in (READING, COLLATING) and (found := constructed_at(site.stage)):
            return found
        return (site.file, site.line, site.function) if site.file else (own_files[0], int(line or 0), "")

    return _slow_lines(seconds, sum(seconds.values()), place) if line.isdigit() else []


def step_lines(loop: Samples) -> list[SlowLine]:
    if loop.count(Role.STEP) < FEWEST_SAMPLES:
        return []
    seconds = {site: spent for site, spent in loop.seconds(Role.STEP).items() if site.file}
    return _slow_lines(seconds, loop.loop_s, lambda site: (site.file, site.line, site.function))


def _slow_lines(seconds: Seconds, total_s: float, place: Callable[[Site], tuple[str, int, str]]) -> list[SlowLine]:
    by_line: dict[tuple[str, int], Seconds] = defaultdict(dict)
    for site, spent in _with_clear_kinds(seconds).items():
        by_line[place(site)[:2]][site] = spent
    slowest = sorted(by_line.items(), key=lambda item: -sum(item[1].values()))[:_MOST_LINES]
    read, lines = cache(source.masked_lines), []
    for (file, line), sites in slowest:
        if (share := sum(sites.values()) / (total_s or 1)) < _LEAST_SHARE:
            break
        text, first = read(file), max(1, line - _CONTEXT)
        lines.append(
            SlowLine(
                file=source.relative(file),
                line=line,
                function=min((place(site)[2] for site in sites), key=len),  # not a comprehension within it
                code="".join(text[line - 1 : line]).strip(),
                calls=_calls(sites),
                share=share,
                kind="waiting" if _share(sites, lambda site: site.kind == Kind.WAITING) > 0.5 else "cpu",
                stage=next(iter(_totals(sites, lambda site: site.stage))) or None,
                context=text[first - 1 : line + _CONTEXT],
                context_from=first,
            )
        )
    return lines


def _calls(sites: Seconds) -> str | None:
    """The innermost function if one has most of the line's time, or else the one that it calls, or its package."""
    names: list[Callable[[Site], str]] = [lambda site: site.leaf, lambda site: site.entry]
    for name_of in names:
        name, share = next(iter(_totals(sites, name_of).items()))
        if share > 0.5:
            return name or None
    return next(iter(_totals(sites, lambda site: site.entry.partition(".")[0]))) or None


def loop_functions(samples: Samples) -> list[LoopFunction]:
    """Of a process without a loader. Without backward passes, shares are of all its time but for imports."""
    role, total_s = Role.FUNCTION, samples.loop_s
    if not samples.loop.steps:
        role, total_s = Role.CALLED_IN_LOOP, sum(samples.seconds(Role.UNKNOWN).values())
    if samples.count(role) < FEWEST_SAMPLES:
        return []
    slowest = sorted(samples.seconds(role).items(), key=lambda item: -item[1])[:_MOST_LINES]
    functions = (LoopFunction(source.relative(site.file), site.function, spent / total_s) for site, spent in slowest)
    return [each for each in functions if each.share >= _LEAST_SHARE]
