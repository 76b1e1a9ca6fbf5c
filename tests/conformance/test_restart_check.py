"""The conformance suite's restart of `open_loader` must be able to fail."""

from dataclasses import replace

import pytest

from loaderbench import conformance
from loaderbench.config.expand import config_from_keys
from loaderbench.config.groups import Groups
from loaderbench.datasets.modality import Case
from loaderbench.loaders.pytorch import PyTorch
from loaderbench.sweep.plan import trial_of


class IgnoresTheSubset(PyTorch):
    def open(self, spec):
        return super().open(replace(spec, subset=None))


class ReplaysItsFirstEpoch(PyTorch):
    def open(self, spec):
        return list(super().open(spec))


@pytest.mark.parametrize(
    ("adapter", "complaint"),
    [
        ("IgnoresTheSubset", "The restarted epoch lost 0 and repeated"),
        ("ReplaysItsFirstEpoch", "began as the restarted"),
    ],
)
def test_a_planted_fault_is_found(sweep, adapter, complaint):
    keys = {"loader.adapter": f"{__file__}:{adapter}", "dataset.samples": 65, "dataset.image_size": 16}
    (plan,) = sweep.plan([config_from_keys(keys | {"workers": 0, "gpus": 0}, Groups())])
    (failure,) = conformance._restart_failures(sweep, [(Case(keys), trial_of("verify", plan, 0))])
    assert complaint in failure
