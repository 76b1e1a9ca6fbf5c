import io

import numpy as np
import pytest

import tiny
from libraries import require
from loaderbench.loaders.webdataset import WebDataset, _to_files


@pytest.mark.parametrize("task", ["classification", "detection"])
def test_shards_hold_the_bytes_that_the_library_s_own_writer_gives(task, tmp_path):
    require("webdataset")
    from webdataset import TarWriter

    data, shards = tiny.prepared(tmp_path, task), np.array_split(np.arange(23)[::-1], 3)
    WebDataset().write_shards(data, shards, tmp_path, {})
    for number, ids in enumerate(shards):
        expected = io.BytesIO()
        with TarWriter(expected, encoder=False, mtime=0) as tar:
            for id in ids.tolist():
                tar.write({"__key__": f"{id:07d}", **_to_files(data.manifest.schema, data.row(id), "jpg")})
        assert (tmp_path / f"{number:07d}.tar").read_bytes() == expected.getvalue()
