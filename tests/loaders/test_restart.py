import pytest

from libraries import require, require_minio
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.loaders.registry import adapter_names, find_adapter
from loaderbench.sweep.plan import long_run_of


@pytest.mark.parametrize("name", adapter_names())
def test_a_long_run_may_break_off_an_epoch_to_time_the_next_ones_start(sweep, name):
    require(name)
    keys = [f"loader={name}", "gpus=0", "dataset.samples=101", "dataset.image_size=32", "batch_size=1", "workers=1"]
    keys += ["loader.spawn_workers=false"] * (name == "grain")  # test_grain.py spawns them
    keys += ["loader.jit_cache=true"] * (name == "ffcv")  # its conformance has a case that compiles afresh
    if not find_adapter(name).supports.local:
        require_minio()
        keys.append("storage=minio")
    (plan,) = sweep.plan(expand(keys, False, Groups())[0])
    outcome = sweep.runner.run(long_run_of(plan, 0.001))
    assert (outcome.status, outcome.message) == ("ok", "")
