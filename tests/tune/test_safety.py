import tarfile
from dataclasses import replace
from io import BytesIO

import pytest
import yaml

from commands import BROKEN
from loaderbench.config.expand import config_from_keys
from loaderbench.config.groups import Groups
from loaderbench.tune.winner import snippet

BUYS_SPEED = (
    f"loader=custom loader.factory={BROKEN.with_name('resumed_loaders.py')}:quicker_in_blocks +loader.blocks=1,40"
)
KEYS = f"{BUYS_SPEED} allocator=default workers=0 protocol=epochs protocol.epochs=1 repeats=3 out=out"


@pytest.mark.parametrize(("asked", "blocks"), [("", 1), ("tune.shuffle_quality=0", 40)])
def test_tune_trades_the_shuffle_for_speed_only_if_asked(command, tmp_path, asked, blocks):
    done = command(f"tune {KEYS} {asked}")
    assert yaml.safe_load((tmp_path / "out" / "best.yaml").read_text())["loader.blocks"] == blocks
    assert ("Passed over for a shuffle quality below 0.75: 1 setting" in done.stdout) == (not asked)


def test_tune_prints_its_winner_without_loaderbench(command, tmp_path):
    keys = "workers=0 loader.prefetch=2 decoder=pil dataset.samples=33 dataset.image_size=16 batch_size=8 gpus=0"
    done = command(f"tune {keys} tune.trials=1 protocol=epochs out=out")
    for text in (done.stdout, *((tmp_path / "out" / page).read_text() for page in ("report.html", "report.md"))):
        assert "batch_size=8, num_workers=0, pin_memory=False," in text


@pytest.mark.parametrize("name", ["pytorch", "torchdata", "webdataset"])
def test_the_snippet_runs(name, tmp_path):
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        for id in range(20):
            tar.addfile(tarfile.TarInfo(f"{id}.cls"), BytesIO())
    names = {"dataset": range(20), "shards": [str(tmp_path / "0.tar")], "decode": lambda row: (int(row["__key__"]),)}
    config = config_from_keys({"loader": name, "workers": 1, "batch_size": 8, "gpus": 0}, Groups())
    exec(snippet(config), names)
    batches = [(batch[0] if name == "webdataset" else batch).tolist() for batch in names["loader"]]
    ids = [id for batch in batches for id in batch]
    assert (len(batches), sorted(ids)) == (3, list(range(20)))
    assert ids != sorted(ids)
    assert "loaderbench" not in snippet(config).partition("\n")[2]
    assert name == "webdataset" or "DistributedSampler(dataset, shuffle=True)" in snippet(replace(config, ranks=2))
    assert ("set_epoch" in snippet(replace(config, ranks=2))) == (name == "pytorch")  # torchdata calls it itself
