import os

import pytest
import torchvision  # noqa: F401  # its import sets a variable of torch's own

import loaderbench
from commands import OWN_CODE
from sources import write
from tiny import encode, picture

SMALL = {"dataset.samples": 101, "dataset.image_size": 32, "batch_size": 8, "workers": 0}


def ids_of(loader):
    return [id for batch in loader for id in batch["id"].tolist()]


def test_a_trial_s_record_and_its_row_open_the_same_loader(trials, results, data_dir):
    (row,) = trials("filter=[0,13] workers=1 loader.prefetch=3 seed=5 model=emulated model.step_ms=0")
    environment, orders = dict(os.environ), []
    for saved in (results.path / "trials" / f"{row['trial_id']}.json", loaderbench.load_results(results.path).iloc[0]):
        with loaderbench.open_loader(saved, data_dir) as loader:
            orders.append([ids_of(loader), ids_of(loader)])
    assert orders[0] == orders[1]
    assert orders[0][0] != orders[0][1]
    assert sorted(orders[0][0]) == [id for id in range(101) if id % 20 in (0, 13)]
    assert dict(os.environ) == environment


def test_a_mapping_or_a_yaml_file_of_keys_will_do(data_dir, tmp_path):
    with loaderbench.open_loader(SMALL | {"loader": "webdataset"}, data_dir) as loader:
        assert sorted(ids_of(loader)) == list(range(101))
    with pytest.raises(loaderbench.UsageError, match="closed"):
        ids_of(loader)
    (tmp_path / "best.yaml").write_text(f"loader: custom\nloader.factory: {OWN_CODE}:healthy\nbatch_size: 2\n")
    assert ids_of(loaderbench.open_loader(tmp_path / "best.yaml")) == list(range(60))


@pytest.mark.parametrize("name", ["pytorch", "torchdata"])
def test_a_loader_that_reads_by_index_knows_its_length(data_dir, name):
    with loaderbench.open_loader(SMALL | {"loader": name, "filter": ["0", "13"]}, data_dir) as loader:
        assert len(loader) == len(list(loader)) == 2


def test_a_stream_does_not_guess_its_length(data_dir):
    with loaderbench.open_loader(SMALL | {"loader": "webdataset"}, data_dir) as loader:
        assert loader
        with pytest.raises(TypeError, match="not known beforehand"):
            len(loader)


def test_class_names_in_a_yaml_file_stay_text(data_dir, tmp_path):
    for seed, name in enumerate(["010", "8", "no"]):
        write(tmp_path / "images" / name / "0.jpg", encode(picture(seed)))
    (tmp_path / "mine.yaml").write_text(f"dataset: folder\ndataset.path: {tmp_path / 'images'}\nfilter: [010, no]\n")
    with loaderbench.open_loader(tmp_path / "mine.yaml", data_dir) as loader:
        assert sorted(next(iter(loader))["label"].tolist()) == [0, 2]


def test_wrong_keys_are_refused(data_dir):
    with pytest.raises(loaderbench.UsageError, match="did you mean workers"):
        loaderbench.open_loader({"worker": 2}, data_dir)
    with pytest.raises(loaderbench.UsageError, match="Cannot read"):
        loaderbench.open_loader("nowhere.yaml")
