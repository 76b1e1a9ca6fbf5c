from dataclasses import replace
from pathlib import Path

import pytest

from loaderbench.config.expand import config_from_keys, expand
from loaderbench.config.groups import GROUPS as ALL_GROUPS
from loaderbench.config.groups import Groups
from loaderbench.config.overrides import parse
from loaderbench.config.schema import RULES
from loaderbench.errors import UsageError
from loaderbench.settings import Choice

GROUPS = Groups()


def configs(*overrides, sweep=True, groups=GROUPS):
    return expand(["gpus=0", *overrides], sweep, groups)[0]


def test_a_knob_applies_only_to_the_options_that_own_it():
    found = configs("model=none,emulated", "model.step_ms=10,20")
    assert [(one.model.name, one.model.knobs.get("step_ms")) for one in found] == [
        ("none", None),
        ("emulated", 10),
        ("emulated", 20),
    ]
    assert found[0].id == configs()[0].id


def test_an_id_does_not_depend_on_spelling_or_on_how_the_sweep_is_run():
    one = configs("model=emulated", "model.step_ms=100", "filter=[b,a]", "repeats=9", "out=x")
    assert one[0].id == configs("filter=[a, 'b']", "model=emulated", "ranks=1")[0].id
    assert one[0].id != configs("filter=[a,b]", "model=emulated", "seed=1")[0].id


def test_local_storage_has_no_network():
    found = configs("storage=local,minio", "network=direct,aws")
    assert [(one.storage.name, one.network.name) for one in found] == [
        ("local", "direct"),
        ("minio", "direct"),
        ("minio", "aws"),
    ]


def test_hydra_s_sweep_grammar_works():
    assert [one.workers for one in configs("workers=range(0,5,2)")] == [0, 2, 4]
    assert {one.loader.name for one in configs("loader=glob(*torch*)")} == {"pytorch", "torchdata", "s3torch"}


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("[1.10,null,007,true]", ("007", "1.10", "null", "true")),
        ("[café,hot dog]", ("café", "hot dog")),
        ("['a,b',\"c]\"]", ("a,b", "c]")),
        ("[o'clock,rock'n]", ("o'clock", "rock'n")),
        ("[=1+1,<b>,${HOME}]", ("${HOME}", "<b>", "=1+1")),
        ("[none]", ("none",)),
        ("dog", ("dog",)),
    ],
)
def test_class_names_stay_text(text, names):
    assert [one.filter for one in configs(f"filter=none,{text}")] == ["none", names]


def test_paths_stay_text(tmp_path):
    odd = tmp_path / "café, (1) ${x}"
    odd.mkdir()
    assert configs("dataset=folder", f"dataset.path={odd}")[0].dataset.knobs["path"] == str(odd)
    assert expand(["out=~/1.10"], False, GROUPS)[1].out == (Path.home() / "1.10").resolve()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("worker=2", "did you mean workers"),
        ("loader=pytoch", "did you mean pytorch"),
        ("experiment=quik", "did you mean quick"),
        ("loader.prefech=3", "did you mean loader.prefetch"),
        ("model.step_ms=3", "belongs to model=emulated"),
        ("workers=2,-1", "workers must be at least 0"),
        ("batch_size=0", "batch_size must be at least 1"),
        ("loader=ffcv loader.prefetch=0", "loader.prefetch must be at least 1"),
        ("loader=litdata loader.shard_size=0", "loader.shard_size must be at least 1"),
        ("loader=spdl loader.downloads=0", "loader.downloads must be above 0"),
        ("workers=1.5", "whole number"),
        ("workers=true", "whole number"),
        ("shuffle=maybe", "true or false"),
        ("protocol.seconds=inf", "a number"),
        ("cache=colt", "did you mean cold"),
        ("workers", "Expected KEY=VALUE"),
        ("workers=1,,2", "Cannot read"),
        ("filter=[]", "keep nothing"),
        ("dataset=folder", "needs dataset.path"),
        ("loader=custom loader.factory=nowhere.py:make", "does not exist"),
        ("loader=custom loader.factory=make", "path/to/file.py:make"),
        ("gpus=2 ranks=3", "does not fit"),
        ("rect=true", "phase=eval"),
        ("network=aws", "storage=minio"),
        ("repeats=1,2", "one value"),
        ("seed=range(300) max_trials=1000", "raise max_trials"),
        ("seed=range(0,1000000000)", "1,000,000,000 values, above the limit of 10,000 trials: raise max_trials"),
        ("model=emulated model.step_ms=shuffle(range(0,1,1e-9))", "above the limit of 10,000"),
        ("model=emulated model.step_ms=range(9000) model.slowdown=range(1,9001)", "405,000,000 trials, above"),
        ("seed=range(0,5,0)", "never ends"),
        ("+loader.chunk=2", "Unknown key"),
        ("storage=minio network=custom network.rtt_ms=-1", "network.rtt_ms must be at least 0"),
        ("storage=minio network=custom network.rtt_ms=nan", "network.rtt_ms must be a number"),
        ("storage=minio network=custom network.rtt_ms=1e5", "network.rtt_ms must be at most 10,000"),
        ("storage=minio network=custom network.mbps=0", "network.mbps must be at least 0.01"),
        ("storage=minio network=custom network.mbps=fast", "network.mbps must be a number"),
        ("model=emulated model.stragglers=2", "at most 1"),
        ("shuffle=2", "true or false"),
        ("repeats=many", "a whole number or auto"),
        ("dataset.samples=0", "dataset.samples must be at least 1"),
        ("dataset.samples=2.5", "dataset.samples must be a whole number"),
        ("dataset.samples=true", "dataset.samples must be a whole number"),
        ("dataset.seed=-1", "dataset.seed must be at least 0"),
        ("dataset.image_size=big", "dataset.image_size must be a whole number"),
        ("dataset=coco dataset.skip_bad=perhaps", "true or false"),
        ("dataset.image_size=100000", "at most 8,192"),
    ],
)
def test_a_wrong_call_names_its_cause(overrides, message):
    with pytest.raises(UsageError, match=message):
        configs(*overrides.split())


def test_the_schema_has_every_key_but_the_libraries_own():
    owned = (f"{g}.{knob}" for g in ALL_GROUPS[1:] for option in GROUPS.options(g) for knob in GROUPS.knobs(g, option))
    assert {*GROUPS.defaults, *owned} - {*ALL_GROUPS} == {key for key in RULES if not key.startswith("loader.")}


def test_several_values_need_multirun():
    with pytest.raises(UsageError, match="add -m"):
        configs("workers=0,2", sweep=False)


def test_a_preset_is_a_union_of_grids_that_typed_keys_override(tmp_path):
    (tmp_path / "experiment").mkdir()
    preset = (
        "common: {batch_size: 7}\ngrids:\n- {workers: '0,1'}\n- {workers: 1}\n- {model: emulated, model.step_ms: 5}\n"
    )
    (tmp_path / "experiment" / "mine.yaml").write_text(preset)
    groups = Groups(tmp_path)
    found = configs("experiment=mine", sweep=False, groups=groups)
    assert [(one.workers, one.model.name, one.batch_size) for one in found] == [
        (0, "none", 7),
        (1, "none", 7),
        (2, "emulated", 7),
    ]
    assert len(configs("experiment=mine", "workers=3", "model=none", sweep=False, groups=groups)) == 1


@pytest.mark.parametrize("name", GROUPS.options("experiment"))
def test_every_preset_expands(name):
    assert len(configs(f"experiment={name}")) > 1


CUSTOM = ("loader=custom", f"loader.factory={__file__}:make")


def test_a_plus_adds_a_knob_to_a_custom_loader_alone():
    found = configs(*CUSTOM, "loader=pytorch,custom", "+loader.chunk=2,x", "+loader.prefetch=4")
    assert [(one.loader.knobs.get("chunk"), one.loader.knobs["prefetch"]) for one in found] == [
        (None, 4),
        (2, 4),
        ("x", 4),
    ]


def test_the_new_keys_of_a_custom_loader_leave_its_id_alone():
    (config,) = configs(*CUSTOM, "loader.audit=true", "loader.count=null", "loader.code=null")
    assert config.id == replace(config, loader=Choice("custom", {"factory": config.loader.knobs["factory"]})).id


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loader.cuont=len", r"did you mean loader.count.*write \+loader.cuont="),
        ("loader.audit=no", "true or false"),
        ("loader.count=nowhere.py:count", "does not exist"),
        (f"loader.code=[{__file__},nowhere]", "nowhere, which does not exist"),
        ("+loader.sizes=[1,2]", "in quotes"),
    ],
)
def test_a_custom_loader_s_wrong_key_names_its_cause(override, message):
    with pytest.raises(UsageError, match=message):
        configs(*CUSTOM, override)


def test_max_trials_raises_the_limit_on_a_range():
    assert len(parse(["seed=range(20000)", "max_trials=100000"], True, GROUPS.options)["seed"]) == 20000


@pytest.mark.parametrize("text", ["", "# to do\n", "common: {}\ngrids: []\n", "grids: [{}]\n"])
def test_an_empty_preset_is_refused(tmp_path, text):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(text)
    with pytest.raises(UsageError, match=r"mine\.yaml is empty"):
        configs("experiment=mine", groups=Groups(tmp_path))


def test_a_blocking_step_is_stored_as_null_and_read_back_as_blocking():
    blocking, overlapping = configs("model=emulated", "model.overlap=false,true")
    assert blocking.model.knobs["overlap"] is None
    assert config_from_keys(blocking.keys(), Groups()).id == blocking.id
    assert configs("model=emulated")[0].id == overlapping.id != blocking.id
