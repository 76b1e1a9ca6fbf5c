from dataclasses import replace

import specs
from loaderbench.adapters import EpochSampler, Unavailable, Unsupported, data_loader
from loaderbench.loaders.shared.torch_loader import PlainFiles
from loaderbench.trial.job import of_error


def test_an_adapter_needs_no_knobs(tmp_path):
    spec = replace(specs.written("pytorch", tmp_path, workers=1), knobs={})
    assert sorted(specs.ids(data_loader(PlainFiles(spec), spec, sampler=EpochSampler(spec)))) == list(range(23))


def test_a_subclass_of_a_refusal_has_its_status():
    own = (type("NoVideo", (base,), {})("why") for base in (Unsupported, Unavailable))
    assert [of_error(error).status for error in own] == ["unsupported", "unavailable"]
