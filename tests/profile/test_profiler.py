"""The context manager, and the page."""

import json
import time

import pytest
from torch.utils.data import DataLoader
from torchvision.transforms import Compose

from loaderbench import Profiler
from profiling import Slow, train


def test_a_block_that_fails_gets_its_answer_and_page_and_torch_is_left_as_it_was(tmp_path, capsys):
    def hostile(sample):
        time.sleep(0.02)
        return sample

    def fail():
        train(loader)
        raise KeyboardInterrupt

    hostile.__name__ = "<script>$x^$"
    loader = DataLoader(Slow(10, transform=Compose([hostile])))
    classes = DataLoader, type(iter(loader)), Compose
    before = [dict(vars(cls)) for cls in classes]
    with pytest.raises(KeyboardInterrupt), Profiler(tmp_path) as profiler:
        fail()
    assert [dict(vars(cls)) for cls in classes] == before
    assert len(capsys.readouterr().out.splitlines()) == 6
    assert profiler.result["loaders"][0]["samples"] == 10
    assert profiler.result == json.loads((tmp_path / "profile.json").read_text())
    page = (tmp_path / "profile.html").read_text()
    assert ("&lt;script&gt;$x^$" in page, "<script>" in page) == (True, False)
    assert {file.stem for file in tmp_path.glob("figures/*.png")} == {"timeline", "stages"}
