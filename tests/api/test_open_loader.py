import json
import os

import pytest
import torch
import torchvision  # noqa: F401  # its import sets a variable of torch's own

import loaderbench
from commands import OWN_CODE
from layouts import DATASETS, lay_out
from sources import write
from tiny import encode, image_folder, picture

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


def test_a_benchmark_s_sample_limit_does_not_reach_training(data_dir, tmp_path):
    keys = {
        "dataset": "folder",
        "dataset.path": str(image_folder(tmp_path / "set")),
        "dataset.samples": 9,
        "workers": 0,
    }
    (best := tmp_path / "best.yaml").write_text(json.dumps(keys | {"protocol": "steady", "model": "none"}))
    with pytest.warns(match="only dataset.samples=9"), loaderbench.open_loader(best, data_dir) as loader:
        assert len(ids_of(loader)) == 23
    for config, overrides in [(best, {"dataset.samples": 9}), (keys, None)]:
        with loaderbench.open_loader(config, data_dir, overrides=overrides) as loader:
            assert len(ids_of(loader)) == 9


def test_a_file_s_data_dir_is_used_unless_another_is_given(tmp_path):
    (best := tmp_path / "best.yaml").write_text(json.dumps(SMALL | {"data_dir": str(tmp_path / "saved")}))
    loaderbench.open_loader(best, tmp_path / "given").close()
    assert not (tmp_path / "saved").exists()
    loaderbench.open_loader(best).close()
    assert (tmp_path / "saved" / "datasets").is_dir()


def test_a_data_dir_of_another_host_gives_way_to_the_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (best := tmp_path / "best.yaml").write_text(json.dumps(SMALL | {"data_dir": str(tmp_path / "best.yaml" / "data")}))
    with pytest.warns(match="Cannot make the file's data_dir"), loaderbench.open_loader(best) as loader:
        assert len(ids_of(loader)) == 101


def without_a_split(root, kind):
    if kind in DATASETS:
        for held_out in lay_out(root, kind).rglob("val*"):
            held_out.rename(root.with_name("elsewhere"))
            break
        return {"dataset": DATASETS[kind], "dataset.path": root}
    if kind == "text":
        return {"dataset": "text", "dataset.path": write(root / "a.jsonl", b'{"text": "one"}\n{"text": "two"}\n')}
    if kind == "table":
        rows = [f"{write(root / f'{n}.jpg', encode(picture(n))).name},{n % 2}\n" for n in range(20)]
        write(root / "labels.csv", "".join(["file,label\n", *rows]).encode())
        return {"dataset": "folder", "dataset.path": root}
    return {"dataset": "folder", "dataset.path": image_folder(root), "dataset.in_place": kind == "in place"}


@pytest.mark.parametrize("kind", ["classes", "in place", "table", "text", *DATASETS])
def test_validation_without_a_held_out_split_is_refused(data_dir, tmp_path, kind):
    keys = without_a_split(tmp_path / "set", kind) | {"workers": 0}
    asked = [(keys, {"phase": "eval"}), (keys | {"phase": "eval"}, None), (keys, ["phase=eval", "dataset.split=val"])]
    for config, overrides in asked:
        with pytest.raises(loaderbench.UsageError, match=r"no held-out split.*dataset\.split or dataset\.path"):
            loaderbench.open_loader(config, data_dir, overrides=overrides)
    with loaderbench.open_loader(keys, data_dir, overrides={"phase": "eval", "dataset.split": "train"}) as loader:
        assert ids_of(loader)


def test_a_held_out_split_may_be_found_or_named(data_dir, tmp_path):
    keys = {"dataset": "folder", "dataset.path": lay_out(tmp_path / "set", "files"), "workers": 0}
    for named, count in [({}, 1), ({"dataset.path": image_folder(tmp_path / "other")}, 23)]:
        with loaderbench.open_loader(keys, data_dir, overrides={"phase": "eval"} | named) as loader:
            assert len(ids_of(loader)) == count
    with pytest.raises(loaderbench.UsageError, match="no held-out split"):  # it trains on that one
        loaderbench.open_loader(keys | {"dataset.split": "val"}, data_dir, overrides={"phase": "eval"})


class SeveralDevices:
    """Stands in for the driver's choice of the current GPU. `chosen` is what `set_device` was given."""

    def __init__(self, monkeypatch, count, chosen):
        self.current = chosen or 0
        answers = {"is_available": True, "is_initialized": chosen is not None, "device_count": count}
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: self.current)
        for name in ("_exchange_device", "_maybe_exchange_device"):
            monkeypatch.setattr(torch.cuda, name, self.exchange)

    def exchange(self, index):
        if index < 0:
            return -1
        before, self.current = self.current, index
        return before


class Devices:
    """A custom loader whose one batch is the device that it was told, and the GPU that was current meanwhile."""

    def __init__(self, spec):
        self.spec = spec

    def __iter__(self):
        yield self.spec.device, torch.cuda.current_device()


DEVICES = {"loader": "custom", "loader.factory": f"{__file__}:Devices"}


@pytest.mark.parametrize(
    ("visible", "local_rank", "chosen", "device"),
    [(4, None, None, 0), (4, 2, None, 2), (4, 2, 3, 3), (4, None, 1, 1), (1, 2, None, 0), (4, 2, 0, 2)],
    ids=["alone", "torchrun", "set_device wins", "set_device", "one visible to each", "CUDA started on GPU 0"],
)
def test_each_rank_loads_for_its_own_gpu(monkeypatch, tmp_path, visible, local_rank, chosen, device):
    gpus = SeveralDevices(monkeypatch, visible, chosen)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if local_rank:
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    for tuned_with in (0, 8):
        (best := tmp_path / "best.yaml").write_text(json.dumps(DEVICES | {"gpus": tuned_with, "ranks": 8}))
        assert list(loaderbench.open_loader(best)) == [(f"cuda:{device}", device)]
    assert gpus.current == (chosen or 0)


def test_a_device_that_is_asked_for_is_used(monkeypatch):
    SeveralDevices(monkeypatch, 4, None)
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert list(loaderbench.open_loader(DEVICES, device="cuda:0")) == [("cuda:0", 0)]
    assert list(loaderbench.open_loader(DEVICES | {"gpus": 0})) == [("cpu", 0)]
    assert list(loaderbench.open_loader(DEVICES, overrides=["gpus=0"])) == [("cpu", 0)]


def test_what_was_tuned_on_gpus_opens_without_one(monkeypatch, data_dir):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with loaderbench.open_loader(SMALL | {"gpus": 8, "ranks": 8, "device_prefetch": True}, data_dir) as loader:
        assert sorted(ids_of(loader)) == list(range(101))
    with pytest.raises(loaderbench.UsageError, match="no GPU here"):
        loaderbench.open_loader(SMALL, data_dir, device="cuda")


def test_torchrun_s_ranks_must_have_joined_their_group(monkeypatch, data_dir):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(loaderbench.UsageError, match="init_process_group before open_loader"):
        loaderbench.open_loader(SMALL, data_dir)
