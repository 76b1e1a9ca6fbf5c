"""What people who know Hydra expect of it, through the command line."""

import hashlib
import json
import logging
import shlex
import signal
from datetime import datetime
from pathlib import Path

import pytest
import yaml

from commands import OWN_CODE, rows_of
from loaderbench.cli.main import main
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from released import with_released_defaults

RELEASED = Path(__file__).parents[1] / "release" / "format-1"
GLOBAL = "# @package _global_\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Files in own/, below the working directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own").mkdir()

    def write(**files):
        for name, text in files.items():
            file = tmp_path / "own" / f"{name.replace('__', '/')}.yaml"
            file.parent.mkdir(exist_ok=True)
            file.write_text(text, encoding="utf-8")

    return write


@pytest.fixture
def call(write, capsys, monkeypatch):
    """Like `command`, without the fork server that only trials need."""
    log = logging.getLogger("loaderbench")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def call(arguments):
        try:
            return main(shlex.split(arguments)), *capsys.readouterr()
        except SystemExit as exit:
            return exit.code, *capsys.readouterr()

    return call


@pytest.fixture
def shown(call):
    """These keys' values in each configuration."""

    def shown(arguments, keys):
        status, out, err = call(f"run -m gpus=0 {arguments} --cfg job --resolve")
        assert status == 0, err
        return [tuple(config.get(key) for key in keys.split()) for config in yaml.safe_load_all(out)]

    return shown


def test_resolvers(shown, monkeypatch, tmp_path):
    monkeypatch.setenv("N", "3")
    monkeypatch.setenv("CLASS", "007")
    before = datetime.now().strftime("%H")
    keys = "out='res/${now:%H}' workers=${oc.env:N} shuffle=${oc.env:UNSET,false} filter=${oc.env:CLASS}"
    ((out, *rest),) = shown(keys, "out workers shuffle filter")
    assert out in {str(tmp_path / "res" / hour) for hour in (before, datetime.now().strftime("%H"))}
    assert rest == [3, False, ["007"]]
    keys = "out=${hydra:runtime.cwd}/${loader}-${hydra:runtime.choices.model}"
    assert shown(keys, "out") == [(str(tmp_path / "pytorch-none"),)]


def test_now_is_one_moment_for_a_whole_sweep(shown):
    assert len(set(shown("workers=0,1 seed=${workers} out=${now:%f}", "out"))) == 1


def test_a_key_follows_a_swept_one(shown):
    keys = "loader=pytorch,hub workers=1,4 loader.prefetch=${workers}"
    assert shown(keys, "workers loader.prefetch") == [(1, 1), (4, 4), (1, None), (4, None)]
    keys = "+side=16,32 dataset.image_size=${side} batch_size=${dataset.image_size}"
    assert shown(keys, "dataset.image_size batch_size") == [(16, 16), (32, 32)]


def test_without_resolve_cfg_prints_the_configuration_alone(call):
    printed = yaml.safe_load(call("run seed=${workers} --cfg job")[1])
    assert (printed["seed"], "out" in printed) == (2, False)


@pytest.mark.parametrize("option", ["--config-dir", "--config-path", "-cd", "-cp"])
@pytest.mark.parametrize(
    "text",
    [
        "defaults:\n- loader: webdataset\n- _self_\nworkers: 3\nloader: {prefetch: 5}\n",
        "defaults:\n- override loader: webdataset\nworkers: 3\nloader.prefetch: 5\n",
        "loader: webdataset\nworkers: 3\nloader.prefetch: 5\n",
    ],
)
def test_a_folder_s_config_yaml_is_the_primary_config(shown, write, option, text):
    write(config=text)
    keys = "loader workers loader.prefetch batch_size"
    assert shown(f"{option} own", keys) == [("webdataset", 3, 5, 64)]
    assert shown(f"{option} own loader=hub workers=1", keys) == [("hub", 1, None, 64)]


@pytest.mark.parametrize("how", ["--config-path own --config-name mine", "-cd own -cn mine.yaml", "-cn own/mine.yaml"])
def test_a_named_config_may_extend_ours_and_others(shown, write, how):
    write(base="batch_size: 7\nseed: 1\n", mine="defaults:\n- config\n- base\n- override model: emulated\nseed: 2\n")
    assert shown(how, "model batch_size seed") == [("emulated", 7, 2)]


def test_a_later_file_s_choice_of_option_wins(shown, write):
    write(
        best="loader: hub\nmodel: emulated\n", mine="defaults: [best]\nloader: ffcv\n", experiment__x="loader: spdl\n"
    )
    assert shown("-cd own -cn mine", "loader model") == [("ffcv", "emulated")]
    assert shown("-cd own -cn mine experiment=x", "loader model") == [("spdl", "emulated")]


def test_a_library_typed_over_a_custom_loader_gets_the_file_s_dataset(shown, write):
    write(config="loader: custom\ndataset: cifar10\ndecoder: custom\n")
    assert shown("-cd own loader=pytorch", "dataset decoder") == [("cifar10", "pil")]


def test_the_place_of_self_counts(shown, write):
    write(config="defaults:\n- _self_\n- dataset: cifar10\ndataset: {image_size: 8}\n")
    assert shown("-cd own", "dataset.image_size") == [(32,)]


def test_a_user_s_option_runs_what_it_extends(shown, write):
    write(
        transform__randaug=f"defaults: [custom]\nfactory: {OWN_CODE}:healthy\n",
        dataset__small="defaults: [folder]\npath: own\nside: 24\nimage_size: ${.side}\nsplit: 010\n",
    )
    found = shown("-cd own transform=paper,randaug dataset=small", "transform transform.factory dataset.image_size")
    assert found == [("paper", None, 24), ("custom", f"{OWN_CODE}:healthy", 24)]
    assert shown("-cd own dataset=small dataset.image_size=8", "dataset.image_size dataset.split") == [(8, "010")]


def test_a_link_is_only_its_knobs_and_keeps_its_name(shown, write):
    write(network__lan="rtt_ms: 2\n")
    assert shown("-cd own storage=minio network=lan", "network network.rtt_ms") == [("lan", 2)]


def test_a_user_s_groups(shown, write):
    write(
        config="defaults:\n- site: lab\n- optional tuned: ${dataset}\n- _self_\nworkers: ${site.cores}\n",
        site__lab="cores: 3\nname: lab\n",
        site__cloud="cores: 8\n",
        tuned__cifar10=f"{GLOBAL}batch_size: 512\n",
        size__big=f"{GLOBAL}seed: 9\n",
    )
    found = shown("-cd own site=lab,cloud dataset=random,cifar10", "workers batch_size")
    assert found == [(3, 64), (3, 512), (8, 64), (8, 512)]
    assert shown("-cd own +size=big site.cores=5", "seed workers") == [(9, 5)]
    assert shown("-cd own ~site workers=1", "workers") == [(1,)]


@pytest.mark.parametrize("key", ["experiment", "+experiment"])
@pytest.mark.parametrize("header", [GLOBAL, f"\ufeff{GLOBAL}", ""])
def test_a_global_experiment(shown, write, key, header):
    text = "defaults:\n- override /model: emulated\nmodel: {step_ms: 5}\nfilter: [010, no, 1.10]\n"
    write(experiment__mine=f"{header}{text}hydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n      workers: 0,1\n")
    found = shown(f"-cd own {key}=mine", "model.step_ms workers filter")
    assert found == [(5, workers, ["010", "1.10", "no"]) for workers in (0, 1)]
    assert shown(f"-cd own {key}=mine model=none workers=3", "model workers") == [("none", 3)]


def test_a_preset_s_defaults_list(shown, write, monkeypatch):
    monkeypatch.setenv("WORKERS", "0,1")
    text = (
        "defaults:\n- paper_remote\n- override /transform: none\ncommon:\n  loader: hub\n  workers: ${oc.env:WORKERS}\n"
    )
    write(experiment__mine=text)
    found = shown("-cd own experiment=mine", "loader transform network workers")
    assert found == [("hub", "none", link, workers) for link in ("direct", "aws", "wifi") for workers in (0, 1)]


def test_plus_and_tilde(shown, write):
    write(config=f"loader: custom\nloader.factory: {OWN_CODE}:healthy\nloader.chunk: 2\nworkers: 5\nmodel: emulated\n")
    keys = "loader.chunk loader.other workers model"
    assert shown("-cd own loader.chunk=3 +loader.other=a ++workers=1", keys) == [(3, "a", 1, "emulated")]
    assert shown("-cd own ~loader.chunk ++loader.other=b ~workers ~model", keys) == [(None, "b", 2, "none")]
    assert set(shown("experiment=paper_remote ~repeats ~loader", "repeats loader")) == {(5, "pytorch")}


def test_the_first_release_s_best_yaml_runs_again_as_what_it_was(command, tmp_path):
    stored = yaml.safe_load((RELEASED / "best.yaml").read_text())
    (config,), _ = expand([], False, Groups(config_name="best", config_path=RELEASED))
    assert {key: value for key, value in config.keys().items() if value is not None} == stored
    done = command(f"run --config-name {RELEASED}/best.yaml repeats=1 out=again protocol=epochs")
    (row,) = rows_of(tmp_path / "again")
    assert (row["status"], row["workers"], row["batch_size"]) == ("ok", "0", "8"), done


@pytest.mark.parametrize(
    "keys", [f"loader=custom loader.factory={OWN_CODE}:healthy +loader.n=2", "loader=hub filter=[1e3,no,${x}] ranks=2"]
)
def test_what_cfg_prints_is_a_config(call, write, keys):
    printed = call(f"run gpus=0 {keys} --cfg job --resolve")[1]
    write(best=printed)
    assert call("run -cp own -cn best --cfg job --resolve")[1:] == (printed, "")


@pytest.mark.parametrize(
    ("files", "keys", "message"),
    [
        ({"transform__randaug": "{}"}, "transform=randaug", "does not say what to run"),
        (
            {"transform__randaug": "_target_: a.B\n"},
            "transform=randaug",
            "one of custom, imagenet, log_mel, none, paper",
        ),
        ({"transform__paper": "ops: 2\n"}, "", "In transform/paper.yaml: Unknown key 'transform.ops'"),
        ({"model__mine": "defaults: [none]\nstep_ms: 1\n"}, "model=mine,emulated", "belongs to model=emulated"),
        ({"model__mine": "defaults: [none, emulated]\n"}, "model=mine", "extends both"),
        ({"model__mine": "defaults: [emulatd]\n"}, "model=mine", "did you mean emulated"),
        ({"network__lan": "rtt: 2\n"}, "storage=minio network=lan", "did you mean network.rtt_ms"),
        ({"config": "worker: 2\n"}, "", "did you mean workers"),
        ({"config": "workers: many\n"}, "", "whole number"),
        ({"config": "defaults:\n- override /model: emulated\nmodel:\n  step_ms:5\n"}, "", "chooses model twice"),
        ({"config": "dataset:\n"}, "", "must name an option"),
        ({"config": "experiment: quick\n"}, "", "must name an option in `defaults`"),
        ({"config": "model: {step_ms: 1}\n"}, "", "belongs to model=emulated"),
        ({"config": "network: aws\n"}, "", "add storage=minio"),
        ({"config": "batch_size: ???\n"}, "", "needs batch_size"),
        ({"config": "defaults:\n- dataset: ???\n"}, "", "You must specify 'dataset'"),
        ({"config": "defaults: [config]\n"}, "", "includes its own file"),
        ({"config": "- a\n"}, "", "must hold keys and values"),
        ({"config": "a: [\n"}, "", "config.yaml: while parsing"),
        ({"config": "hydra: {run: {dir: x}}\n"}, "", "set `out`"),
        ({"config": "defaults:\n- override hydra/sweeper: optuna\n"}, "", "on the command line"),
        ({"site__lab": "cores: 2\n"}, "+site=lab", "Unknown key 'site.cores'"),
        ({"site__lab": f"{GLOBAL}seed: 2\n"}, "site=lab", "use +site=lab"),
        ({"mine": "seed: 1\n"}, "-cn mien", "did you mean mine"),
        ({"mine": "seed: 1\n"}, "-cp own", "has no config.yaml"),
        ({}, "+lr=0.1", "Unknown key 'lr'"),
        ({}, "~worker", "did you mean workers"),
        ({}, "~workers=2", "Expected KEY=VALUE or ~KEY"),
        ({}, "seed=${worker}", "Cannot resolve seed=${worker}"),
        ({}, "seed=${workers} workers=${seed}", "Cannot resolve"),
        ({}, "seed=${oc.env:NOT_SET_HERE}", "'NOT_SET_HERE' not found"),
        ({}, "workers=0,1 batch_size=${workers}", "batch_size must be at least 1"),
        ({}, "workers=0,1 out=${workers}", "out is the same for a whole sweep"),
        ({}, "workers=interval(0,4)", "Cannot read"),
        ({}, "hydra/sweeper=optuna", "hydra/sweeper is loaderbench's to set"),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(call, write, files, keys, message):
    write(**files)
    status, _, err = call(f"run -m -cd own {keys} --cfg job")
    assert (status, err.count("\n")) == (2, 1), err
    assert message in err


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("", "out=res/${oc.env:AWS_SECRET_ACCESS_KEY}"),
        ("", "seed=${oc.env:SHORT_TOKEN}"),
        ("", "storage.secret_key=planted-secret out=${oc.env:LOADERBENCH_SECRET_KEY}"),
        ("", "storage.secret_key=planted-secret out=${storage.secret_key}"),
        ("", "storage=s3 storage.url=${oc.env:PLACE}"),
        ("", "+name=AWS_SECRET_ACCESS_KEY out=${oc.env:${name}}"),
        ("a: ${oc.env:AWS_SECRET_ACCESS_KEY}\nfilter: ${a}\n", ""),
        ("common:\n  out: ${oc.env:AWS_SECRET_ACCESS_KEY}\n", ""),
        ("storage: {secret_key: planted-secret}\n", ""),
        ("storage: minio\nstorage.endpoint: http://me:planted-secret@127.0.0.1:1\n", ""),
    ],
)
def test_a_secret_is_refused_before_anything_is_written(call, write, monkeypatch, tmp_path, text, keys):
    monkeypatch.setattr("loaderbench.storage.secrets._known", set())
    monkeypatch.setenv("LOADERBENCH_SECRET_KEY", "")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "planted/in+env")
    monkeypatch.setenv("SHORT_TOKEN", "1234")
    monkeypatch.setenv("PLACE", "s3://me:planted/password@bucket")
    write(config=text)
    status, out, err = call(f"run -cd own {keys}")
    assert status == 2
    assert "credential" in err or "not found" in err
    assert "planted" not in out + err
    assert [path.name for path in tmp_path.iterdir()] == ["own"]


def test_a_search_starts_from_the_files_and_keeps_no_tie(call, write):
    write(config="loader: webdataset\nprotocol.seconds: 2\n")
    start = yaml.safe_load(call("tune -cd own --cfg job")[1])
    assert (start["loader"], start["protocol.seconds"]) == ("webdataset", 2)
    assert yaml.safe_load(call("tune --cfg job")[1])["protocol.seconds"] == 0.5
    assert "no key can follow ${workers}" in call("tune loader.prefetch=${workers} --cfg job")[2]


def test_help_lists_the_knobs_of_the_options_given(call, write):
    write(loader__deep="defaults: [webdataset]\nprefetch: 9\n")
    status, out, _ = call("run -cd own loader=ffcv,deep workers=2 --help")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0
    assert {"loader.quasi_random=false shuffle among a few pages of the file at a time"} <= set(lines)
    assert "loader.prefetch=9 batches per worker" in lines
    assert "did you mean ffcv" in call("run loader=ffvc --help")[2]


@pytest.mark.parametrize(
    ("keys", "digest"), json.loads(Path(__file__).with_name("released_ids.json").read_text()).items()
)
def test_sweeps_under_the_released_defaults_have_the_released_ids(keys, digest):
    configs, _ = expand(["gpus=0", *keys.split()], True, Groups())
    ids = sorted(with_released_defaults(config).id for config in configs)
    assert hashlib.sha256(" ".join(ids).encode()).hexdigest()[:16] == digest
