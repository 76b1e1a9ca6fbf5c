import re

import pytest

from commands import own

STRAGGLING = "ranks=3 model=emulated model.step_ms=2 model.stragglers=0.3 model.slowdown=10"


@pytest.mark.parametrize(
    ("barrier", "least", "most", "reads"),
    [("bsp", 0, 0, None), ("ssp", 4, 4, 2), ("pssp barrier.sample=1", 4, 29, 1), ("asp", 29, 29, 0)],
)
def test_a_barrier_lets_fast_ranks_lead_by_as_much_as_it_allows(trials, results, barrier, least, most, reads):
    """The slow rank waits for the `least` lead, so a barrier that is too strict ends in a timeout."""
    keys = f"{own('held_back_on_rank_2')} +loader.lead={least} ranks=3 protocol=epochs protocol.epochs=1"
    (row,) = trials(f"{keys} barrier={barrier}")
    assert (row["status"], row["samples"]) == ("ok", 720)
    leads = re.findall(r"lead (\d+)", results.log_path(row["trial_id"]).read_text())
    assert len(leads) == 30
    assert least <= max(map(int, leads)) <= most
    assert row["counter_reads_per_step"] >= reads if reads else row.get("counter_reads_per_step") == reads
    trace = results.trace(row["trial_id"])
    assert row["barrier_wait_ms"] == pytest.approx(1000 * (trace["began"] - trace["arrived"]).mean())
    assert "step_spread" in row


def test_the_speeds_of_ranks_at_their_own_pace_add_up(trials, results):
    (row,) = trials(f"dataset.samples=1500 workers=0 {STRAGGLING} barrier=asp batch_size=4 protocol.seconds=0.3")
    (record,) = results.records()
    assert row["status"] == "ok"
    assert sum(record["breakdown"]["rank"].values()) == pytest.approx(row["samples_per_s"])


def test_a_real_model_is_always_bulk_synchronous(trials):
    (row,) = trials("ranks=2 barrier=ssp model=resnet18")
    assert row["status"] == "unsupported"
    assert "itself BSP" in row["message"]


@pytest.mark.parametrize("barrier", ["bsp", "ssp"])
def test_ranks_wait_for_a_straggler_whose_step_overlaps_the_loading(trials, barrier):
    keys = f"dataset.samples=360 workers=0 batch_size=4 {STRAGGLING} protocol=epochs protocol.epochs=1"
    (row,) = trials(f"{keys} barrier={barrier}")
    assert (row["status"], row["model.overlap"], row["samples"]) == ("ok", True, 360)
    # Times count from each rank's own start, which may be late. The exact bounds are tested on a simulated clock.
    assert row["seconds"] >= 15 * 0.02
    assert row["barrier_wait_ms"] > 2
