"""`loaderbench compare` on two profiles, of loops whose speeds are known."""

import json
import random
from dataclasses import replace

import pytest
from torch.utils.data import DataLoader

from loaderbench.cli.compare import main
from loaderbench.errors import UsageError
from loaderbench.profile.analysis.answer import write_profile
from loaderbench.profile.analysis.comparison import compare_profiles
from loaderbench.profile.fields import ProfileFinding, SlowLine
from loaderbench.profile.stored import read_profile
from profiling import Slow, profile_of

pytestmark = pytest.mark.usefixtures("clock")
STEP_S = 0.01


def run(seconds, batches=40, epochs=1, batch_size=1):
    return profile_of(DataLoader(Slow(batches * batch_size, seconds), batch_size), STEP_S, epochs)


def cached():
    """Each sample takes 90 ms the first time, and no time afterwards."""
    seen = set()
    return lambda index: 0 if index in seen else seen.add(index) or 0.09


@pytest.fixture
def compared(tmp_path, capsys):
    def compare(old, new, *options):
        for name, profile in (("old", old), ("new", new)):
            (tmp_path / name).mkdir(exist_ok=True)
            write_profile(profile, tmp_path / name)
        status = main([str(tmp_path / "old"), str(tmp_path / "new" / "profile.json"), *options])
        return status, capsys.readouterr().out

    return compare


def test_a_fix_is_faster_and_its_undoing_fails_the_gate(compared):
    slow, fast = run(0.03), run(0.01)
    line = SlowLine("data.py", 7, "load", "rows = read(path)", None, 0.9, "cpu")
    status, said = compared(slow, replace(fast, loaders=[replace(fast.loaders[0], lines=[line])], step_lines=[]))
    assert status == 0
    assert said.splitlines() == [
        "Faster: training runs 2.00× (1.94–2.06) as fast, from 25.0 to 50.0 samples/s.",
        "The script waited for data 75% of the time, and now waits 50%.",
        "Slowest now: data.py:7  rows = read(path)    90% of loading, CPU",
        "No slow-down was shown.",
    ]
    assert compared(fast, slow)[0] == 1
    assert compared(fast, slow, "--threshold", "60%")[0] == 0
    assert compared(fast, fast, "--strict")[0] == 0


@pytest.mark.parametrize(("batches", "epochs"), [(40, 2), (300, 3)])
def test_later_epochs_are_compared_with_later_ones(compared, batches, epochs):
    old, new = run(0.09, batches, 5), run(cached(), batches, epochs)
    later, first = json.loads(compared(old, new, "--json")[1])["changes"]
    assert (later["epochs"], later["verdict"], later["ratio"]) == ("later", "faster", pytest.approx(10, rel=0.01))
    assert (first["epochs"], first["verdict"], first["ratio"]) == ("first", "tie", pytest.approx(1))


@pytest.mark.parametrize(("batches", "epochs"), [(40, 2), (301, 2), (40, 5), (10, 40)])
def test_slow_starts_of_epochs_are_a_slow_down_and_not_noise(batches, epochs):
    new = run(lambda index: STEP_S * batches * (index == 0), batches, epochs)
    comparison = compare_profiles(run(0, batches, epochs), new)
    assert (comparison.outcome, comparison.changes[0].ratio.value) == ("regression", pytest.approx(0.5, rel=0.02))


def test_a_first_epoch_is_not_held_against_later_ones():
    (change,) = compare_profiles(run(cached(), epochs=4), run(cached())).changes
    assert (change.epochs, change.ratio.value) == ("first", pytest.approx(1))


def test_speeds_are_in_samples_when_the_batch_size_changes():
    (change,) = compare_profiles(run(0.01), run(0.01, batch_size=4)).changes
    assert (change.old_speed, change.new_speed) == pytest.approx((50, 80))


def test_a_rare_stall_counts_in_full():
    (change,) = compare_profiles(run(0), run(lambda index: 0.39 * (index == 20))).changes
    assert change.ratio.value == pytest.approx(0.5)


def test_noise_is_seldom_a_change_and_fails_only_under_strict(compared):
    noise = random.Random(0)
    runs = [run(lambda _: noise.expovariate(20)) for _ in range(30)]
    outcomes = [compare_profiles(old, new).outcome for old in runs for new in runs if old is not new]
    assert outcomes.count("regression") < 0.05 * len(outcomes)
    few = run(0.01, batches=6)
    assert [compared(few, few, *options)[0] for options in ([], ["--strict"])] == [0, 1]


def test_a_crash_or_wrong_data_is_a_regression_however_fast(compared):
    old, new = run(0.03), run(0.01)
    assert compared(old, replace(new, exit_status=130))[0] == 0
    for crashed in (replace(new, exit_status=1), replace(new, exit_status=1, loaders=[])):
        status, said = compared(old, crashed)
        assert (status, said.endswith("The script failed with status 1.\n")) == (1, True)
    loader = replace(new.loaders[0], settings={"num_workers": 2})
    finding = ProfileFinding("repeated_data", loader.name, "All 2 workers deliver the same data.", "")
    status, said = compared(old, replace(new, loaders=[loader], findings=[finding]), "--json")
    assert (status, json.loads(said)["broken"][0]["message"]) == (1, finding.figure)


def test_what_cannot_be_compared_is_refused(compared, tmp_path):
    profile = run(0.01)
    with pytest.raises(UsageError, match="NEW has no training speed"):
        compared(profile, replace(profile, loaders=[]))
    with pytest.raises(UsageError, match=r"old is a profile, and .* is not: give two profiles"):
        main([str(tmp_path), str(tmp_path / "old")])
    for text in ("", "[]", '{"schema_version": 1}', '{"schema_version": 1, "loaders": 3}'):
        (tmp_path / "new" / "profile.json").write_text(text)
        with pytest.raises(UsageError, match="is not a profile, or is damaged"):
            main([str(tmp_path / "old"), str(tmp_path / "new")])


def test_a_profile_is_read_back_as_it_was_written(tmp_path):
    write_profile(profile := run(0.01), tmp_path)
    assert read_profile(tmp_path) == profile
