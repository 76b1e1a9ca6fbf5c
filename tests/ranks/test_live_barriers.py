import numpy as np
import pytest

from commands import own

STRAGGLING = "ranks=3 model=emulated model.step_ms=2 model.stragglers=0.3 model.slowdown=10"


def widest_lead(trace):
    """In steps begun, at any moment. Forks of one host start an epoch within a step of each other."""
    began = [trace["began"][trace["rank"] == rank] for rank in range(3)]
    return np.ptp([times.searchsorted(began[0], "right") for times in began], axis=0).max()


def test_a_looser_barrier_lets_fast_ranks_lead_by_as_much_as_it_allows(trials, results):
    keys = f"{own('healthy')} {STRAGGLING} protocol=epochs protocol.epochs=1"
    bsp, ssp, asp, sampled = trials(f"{keys} barrier=bsp,ssp,asp,pssp barrier.sample=1")
    assert [row["samples"] for row in (bsp, ssp, asp, sampled)] == [720] * 4
    assert widest_lead(results.trace(ssp["trial_id"])) <= 4 + 2
    assert bsp["step_spread"] < ssp["step_spread"] < asp["step_spread"]
    assert asp["counter_reads_per_step"] == 0
    assert ssp["counter_reads_per_step"] >= 2
    assert sampled["counter_reads_per_step"] >= 1
    assert asp["barrier_wait_ms"] < ssp["barrier_wait_ms"]


@pytest.mark.parametrize("loader", [own("endless"), "dataset.samples=1500 workers=0"])
def test_ranks_at_their_own_pace_are_counted_in_one_steady_window(trials, results, loader):
    (row,) = trials(f"{loader} {STRAGGLING} barrier=asp batch_size=4 protocol.seconds=0.3")
    (record,) = results.records()
    by_rank = record["breakdown"]["rank"]
    assert (row["status"], row["timed_as"]) == ("ok", "steady")
    assert by_rank["0"] > by_rank["2"] > 0
    assert sum(by_rank.values()) == pytest.approx(row["samples_per_s"])


def test_a_real_model_is_always_bulk_synchronous(trials):
    (row,) = trials("ranks=2 barrier=ssp model=resnet18")
    assert row["status"] == "unsupported"
    assert "itself BSP" in row["message"]
