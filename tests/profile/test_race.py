"""`--try`: the search on made-up machines, and single runs on real loaders."""

import random
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from pytest import approx  # noqa: PT013
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from loaderbench.profile.analysis import answer
from loaderbench.profile.analysis.summary import summarise
from loaderbench.profile.fixes.offer import Offer
from loaderbench.profile.fixes.plan import Fixes
from loaderbench.profile.recorder.channel import HostTimes, StepModel, TimedRun
from loaderbench.profile.recorder.equivalence import SharedHandles
from loaderbench.profile.recorder.replay import Replayer
from loaderbench.profile.session.race import (
    LoaderSettings,
    MeasuredStep,
    RaceError,
    RaceLimits,
    SettingsRace,
    check_raceable,
)
from profiling import Slow, recording, train

STEP_S, NOTHING = 0.01, Offer()
NO_WORKERS, TWO = LoaderSettings(0, None, False, False), LoaderSettings(2, 2, False, False)


def race(batch_s, present, noise=0.01, seed=0, offer=NOTHING, **limits):
    draw = random.Random(seed)

    def run(settings):
        if isinstance(seconds := batch_s(settings), str):
            return TimedRun(error=seconds)
        return TimedRun(max(seconds, STEP_S) * draw.lognormvariate(0, noise), STEP_S, knows_epoch=True)

    return SettingsRace(
        run, present, MeasuredStep(StepModel(STEP_S, 0), 0), RaceLimits(8, **limits), audit=lambda: offer
    ).run()


def answer_to(result, load_s):
    with recording() as session:
        train(DataLoader(Slow(30, load_s)), STEP_S)
        session.race = result
        return answer.lines(summarise(session))


@pytest.mark.parametrize(
    ("present", "batch_s", "change", "gain"),
    [
        (NO_WORKERS, lambda s: 0.04 / s.num_workers if s.num_workers else 0.05, {"num_workers": 4}, 5),
        (TWO, lambda s: STEP_S + 0.005 * (not s.persistent_workers), {"persistent_workers": True}, 1.5),
        (TWO, lambda s: STEP_S + 0.004 * (s.prefetch_factor != 8), {"prefetch_factor": 8}, 1.4),
        (TWO, lambda s: STEP_S + 0.003 * (not s.pin_memory), {"pin_memory": True}, 1.3),
        (LoaderSettings(32, 2, True, True), lambda s: 0.02 if s.num_workers > 8 else STEP_S, {"num_workers": 8}, 2),
        (TWO, lambda s: "out of memory" if s.num_workers > 4 else 0.08 / (s.num_workers or 0.5), {"num_workers": 4}, 2),
    ],
)
def test_the_advice_is_the_least_change_that_cures_the_fault(present, batch_s, change, gain):
    changes, interval, _ = race(batch_s, present, can_pin=True).winners[0]
    assert changes == change
    assert interval.low < gain < interval.high < 1.1 * gain


PHOTOS = Offer(
    dataset={"class": "0"},
    room=10**9,
    keeps={"transforms": 10**8},
    kept_steps=1,
    last_kept="Resize",
    cheaper=["uint8", "allocator"],
    reduced_size=256,
    pixel_difference=0.7,
    is_random=True,
)


def of_photos(settings):
    """Keeping saves most, uint8 half of the rest and the allocator nothing. There are four cores."""
    fixes = settings.fixes
    return (
        (0.08 if fixes.keep else 0.3 if fixes.reduced_size else 0.8)
        / (1 + fixes.uint8)
        / min(4, settings.num_workers or 1)
    )


def test_fixes_that_gain_are_combined_and_the_workers_are_settled_again():
    first, *_, last = race(of_photos, TWO, noise=0.001, offer=PHOTOS, has_idle_cores=False).winners
    assert (first.changes["num_workers"], first.fixes) == (4, Fixes("transforms", 1, uint8=True))
    assert (first.gain.value, last.fixes.reduced_size, last.fixes.keep) == (approx(40, rel=0.01), 256, None)


def test_no_fix_is_tried_where_a_setting_is_enough():
    result = race(
        lambda settings: 0.02 / (settings.num_workers or 1), NO_WORKERS, offer=replace(PHOTOS, reduced_size=0)
    )
    assert not any(settings.fixed for settings in result.tried)


def profile_after(result):
    with recording() as session:
        train(DataLoader(Slow(30, 0.1)), STEP_S)
        session.race = result
        return summarise(session)


def test_a_change_to_the_data_is_never_the_first_advice(clock):
    def batch_s(settings):
        return 0.02 if settings.fixes.reduced_size else 0.1 if settings.fixes.keep else 0.2

    advice = profile_after(race(batch_s, NO_WORKERS, offer=PHOTOS)).advice
    assert [(each.changes_data, each.pixel_difference) for each in advice] == [(False, 0), (True, 0.7)]
    alone = profile_after(race(batch_s, NO_WORKERS, offer=replace(PHOTOS, keeps={})))
    assert (alone.advice, [each.changes_data for each in alone.set_apart]) == ([], [True])
    assert "Changing pixels by 0.7 of 255 (--apply out:1)" in answer.text(alone, Path("out"))


@pytest.mark.parametrize(("kept_s", "said"), [(0.18, "Only 10% of its 100.0 MB fits"), (0.2, "of which only 10% fits")])
def test_the_answer_says_so_if_only_a_part_fits(clock, kept_s, said):
    offer = replace(PHOTOS, room=10**7, reduced_size=0)
    result = race(lambda settings: kept_s if settings.fixes.keep else 0.2, NO_WORKERS, noise=0.001, offer=offer)
    assert said in answer.text(profile_after(result), Path("out"))


def test_batches_out_of_order_are_advised_plainly(clock):
    result = race(lambda it: STEP_S if it.in_order is False else 0.02 + 0.02 * (it.num_workers != 2), NO_WORKERS)
    assert "no two runs have the same order" in profile_after(result).advice[0].effects[-1]


def test_noise_alone_is_seldom_advice():
    assert sum(bool(race(lambda _: 0.02, TWO, noise=0.1, seed=seed).winners) for seed in range(200)) <= 10


def test_a_fed_step_is_told_what_there_is_to_gain_at_most(clock):
    lines = answer_to(race(lambda _: 1.015 * STEP_S, NO_WORKERS, noise=0.001), 0.015 * STEP_S)
    assert (lines[0], lines[3]) == ("Your loader is not the bottleneck: at most 2% to gain.", "Nothing to change.")


def test_where_nothing_helps_the_most_that_could_be_gained_is_given(clock):
    lines = answer_to(race(lambda _: 3 * STEP_S, NO_WORKERS, noise=0), 2 * STEP_S)
    assert lines[3].count("up to 3.00×") == 1


def test_a_loader_with_its_own_iter_is_not_raced(clock):
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    with recording() as session:
        train(type("Inheriting", (DataLoader,), {})(range(9)))
        train(Doubling(range(9)))
        session.read_recordings()
        facts = {each.facts.kind: each.facts for each in session.recordings.values()}
    check_raceable([facts["Inheriting"]])
    with pytest.raises(RaceError, match="Doubling has an `__iter__` of its own"):
        check_raceable([facts["Inheriting"], facts["Doubling"]])


def test_the_step_leaves_out_its_warm_up_and_the_wait_for_other_ranks():
    late = [HostTimes(seconds, 0.002, 0) for seconds in [3, 0.1, *[0.01] * 10]]
    waiting = [step._replace(wall_s=step.wall_s + 0.05) for step in late]
    assert MeasuredStep.of([waiting, late]).model == StepModel(approx(0.01), approx(0.002))
    with pytest.raises(RaceError, match="the script did 2"):
        MeasuredStep.of([late[:2]])


def test_batches_that_are_fetched_together_share_their_step():
    model = MeasuredStep.of([[HostTimes(seconds, 0, 0) for seconds in [0, 0, 0, 0.08] * 7 + [0, 0]]]).model
    assert (model.burst, model.seconds) == (4, approx(0.02))


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_run_stands_for_a_whole_epoch_and_reads_new_samples(clock, kind):
    read = []
    dataset = Slow(2000, lambda index: read.append(index) or 0.01)
    replayer, step = Replayer(kind(dataset, 2), 1000, None, SharedHandles()), asdict(StepModel(0.03, 0))
    runs = replayer.run(NO_WORKERS.arguments, 1, step), replayer.run(NO_WORKERS.arguments, 1)
    assert [run.batch_s for run in runs] == approx([0.05, 0.05], rel=0.01)
    assert runs[0].step_s == approx(0.03)
    assert read == list(range(len(read)))
    assert len(read) < 100


@pytest.mark.parametrize(("load_s", "batch_s"), [(0.015, 0.02), (0.05, 0.052)])
def test_the_stand_in_for_a_gpu_step_overlaps_the_loading(clock, load_s, batch_s):
    model = MeasuredStep.of([[HostTimes(0.002, 0, 0)] * 30], [[0.02] * 29]).model
    run = Replayer(DataLoader(Slow(1000, load_s)), 1000, None, SharedHandles()).run(
        NO_WORKERS.arguments, 1, asdict(model)
    )
    assert (run.batch_s, run.step_s) == approx((batch_s, 0.02), rel=0.01)


def test_a_race_that_is_cut_short_keeps_its_runs_and_the_rounds_that_it_finished(clock):
    def result_after(runs):
        left = iter(range(runs))

        def batch_s(settings):
            if next(left, None) is None:
                raise ChildProcessError("it was interrupted")
            return 0.04 / settings.num_workers if settings.num_workers else 0.05

        return race(batch_s, NO_WORKERS, noise=0.001)

    assert answer_to(result_after(5), 0.04)[3].startswith(
        "The race did not finish: it was interrupted. num_workers=2, persistent_workers=True led, at 2.5"
    )
    late = result_after(16)
    assert (late.cut_short, late.winners[0][0]) == ("it was interrupted", {"num_workers": 4})
    with pytest.raises(RaceError, match="it was interrupted"):
        result_after(1)


def test_persistent_workers_come_with_their_price_and_not_where_they_would_freeze_the_epoch(clock):
    def batch_s(settings):
        return STEP_S + 0.005 * (not settings.persistent_workers)

    result = race(batch_s, TWO)
    assert "persistent_workers changes the random stream" in answer_to(result, 0.005)[3]
    assert not race(batch_s, TWO, can_persist=False).winners


def test_on_a_busy_host_no_worker_is_tried_that_could_only_take_a_core_from_others():
    result = race(lambda settings: 0.2 / (settings.num_workers or 0.9), NO_WORKERS, most_workers=2)
    assert max(settings.num_workers for settings in result.tried) == 2


def test_a_ceiling_that_the_first_steps_do_not_show_is_explained(clock):
    lines = answer_to(race(lambda _: 5 * STEP_S, NO_WORKERS, noise=0), 0.25 * STEP_S)
    assert lines[0].endswith("20% of the time in its first steps, and loading costs 80% of a whole epoch.")
    assert lines[3].endswith("up to 5.00×.")
