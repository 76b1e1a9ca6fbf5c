import pytest

from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.errors import UsageError
from loaderbench.sweep import plan as memory


@pytest.mark.parametrize("name", ["run", "verify", "diagnose", "tune"])
def test_batches_that_cannot_fit_are_refused_before_any_data_is_made(command, tmp_path, monkeypatch, name):
    monkeypatch.setattr(memory, "usable_memory", lambda: 64 * 10**9)
    done = command(f"{name} dataset.image_size=1024 batch_size=10000 gpus=0 data_dir=data")
    assert done.returncode == 2
    assert "takes 125.8 GB" in done.stderr
    assert "limited to 64.0 GB of memory: lower batch_size" in done.stderr
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("keys", "held"),
    [
        ("workers=0", 2),
        ("workers=4", 8),
        ("workers=4 loader.prefetch=100", 8),
        ("workers=0 ranks=3", 6),
        ("workers=8 dataset.samples=100", 2),
        ("workers=8 dataset.samples=100 batch_size=1000000", 2),
        ("workers=32 loader=ffcv loader.prefetch=3", 4),
    ],
)
def test_only_the_batches_that_are_really_held_count(monkeypatch, keys, held):
    configs, _ = expand(["gpus=0", "dataset.image_size=100", "batch_size=100", *keys.split()], False, Groups())
    needed = held * 100 * 100 * 100 * 12
    monkeypatch.setattr(memory, "usable_memory", lambda: needed)
    memory.require_memory(configs)
    monkeypatch.setattr(memory, "usable_memory", lambda: needed - 1)
    with pytest.raises(UsageError, match=f"would hold {held} at once"):
        memory.require_memory(configs)


def test_what_shows_only_once_the_data_is_known_is_a_row(trials, monkeypatch):
    monkeypatch.setattr(memory, "usable_memory", lambda: 10**6)
    assert [row["status"] for row in trials("workers=0 batch_size=8,64")] == ["ok", "unavailable"]
