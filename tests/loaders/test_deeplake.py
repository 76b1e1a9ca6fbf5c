import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from packaging.requirements import Requirement

import tiny
from loaderbench.loaders import deeplake as adapter
from loaderbench.loaders.setup import environments
from loaderbench.loaders.setup import environments as pins
from specs import ids, written


def write_in_many_commits(root):
    import deeplake

    adapter.COMMIT_BYTES = 3000
    spec = written("deeplake", root, workers=2)
    dataset = deeplake.open_read_only(spec.location.root)
    assert len(dataset.history) > 3
    rows = [22, 0, 11, 1]
    assert dataset["image"].get_bytes(rows) == [tiny.encode(tiny.picture(id)) for id in rows]

    # With a manifest that knows no labels, only the query can find them.
    spec = replace(
        spec,
        manifest=replace(spec.manifest, columns=spec.manifest.columns | {"label": spec.manifest.labels * 0}),
        shuffle=False,
    )
    assert ids(adapter.DeepLake().open(replace(spec, classes=(1, 3)))) == [1, 3, 6, 8, 11, 13, 16, 18, 21]


def test_bytes_and_queries_hold_across_commits(within, tmp_path):
    within("deeplake")(write_in_many_commits, tmp_path)


def test_python_3_14_installs_without_it_and_its_row_says_why(trials, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (marker,) = (each.marker for each in map(Requirement, project["dependencies"]) if each.name == "deeplake")
    assert [marker.evaluate({"python_version": version}) for version in ("3.13", "3.14")] == [True, False]
    monkeypatch.setattr(adapter, "sys", SimpleNamespace(version_info=(3, 14, 0)))
    monkeypatch.setattr(pins, "version_of", lambda name: None)
    environments.locate.cache_clear()
    (row,) = trials("loader=deeplake")
    assert row["status"] == "unavailable"
    assert "no build for Python 3.14" in row["message"]
