"""`diagnose` on five jobs, each with one planted cause. Target: it names each of them, and no other.

Each job gets one round and a short long run, with no budget left for remedies. Arguments choose among the causes.
"""

import contextlib
import io
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from loaderbench.cli.main import main as loaderbench
from loaderbench.loaders.pytorch import PyTorch
from loaderbench.loaders.shared.epochs import Epochs

HERE = Path(__file__).resolve()
COMMON = "gpus=0 dataset.samples=1000 dataset.image_size=64 batch_size=16"
COMMON += " model=emulated model.step_ms=2 budget_s=0.1 protocol.confirm_s=2"
PLANTED = {
    "storage": "storage=minio network=aws",
    "decode": "dataset=folder dataset.path={jpegs} dataset.samples=null batch_size=2 dataset.image_size=224",
    "transform": f"transform=custom transform.factory={HERE}:slow_transform",
    "loader": f"loader.adapter={HERE}:SlowLoader",
    "model": "model.step_ms=100",
}


class SlowLoader(PyTorch):
    def open(self, spec: Any) -> Any:
        loader = super().open(spec)
        return Epochs(lambda epoch: (time.sleep(0.03) or batch for batch in loader))


def slow_transform(work: Any) -> Any:
    import torch
    from torchvision.transforms import v2

    return v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32), v2.ElasticTransform()])


def slow_jpegs(folder: Path) -> Path:
    """Progressive and at high quality. Size alone would slow resizing about as much as decoding."""
    import numpy as np
    from PIL import Image

    for index in range(60):
        noise = np.random.default_rng(index).integers(0, 256, (750, 1000, 3), dtype=np.uint8)
        Image.fromarray(noise).save(folder / f"{index}.jpg", quality=95, progressive=True)
    return folder


def main() -> int:
    wrong = 0
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        (root / "jpegs").mkdir()
        jpegs = slow_jpegs(root / "jpegs")
        for cause in sys.argv[1:] or PLANTED:
            places = [f"out={root / cause}", f"data_dir={root / 'data'}"]
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                loaderbench(["diagnose", *f"{COMMON} {PLANTED[cause]}".format(jpegs=jpegs).split(), *places])
            found = json.loads((root / cause / "diagnosis.json").read_text())
            shares = ", ".join(f"{stage} {share:.0%}" for stage, share in found["loader_time"].items())
            named = " or ".join(found["bottlenecks"])
            print(f"planted {cause:10} named {named:10} (waiting {found['waiting_share']:.0%}; {shares})")
            wrong += named != cause
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
