"""Every command and program that the docs show is run, on little data and for a short time."""

import json
import os
import re
import shlex
import shutil
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

import tiny
from commands import BIN
from libraries import require_extra, require_minio
from loaderbench.datasets.modality import find_modality
from loaderbench.storage.minio import Server
from reports import publish
from simulated import around, save, trials
from sources import write, write_tar

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "results" / "README.md"]
IMAGES = 12
# These need a cluster, a package index or every library. Only their keys are checked here; the like of them is run in
# ranks/test_many_hosts.py, install/test_other_python.py and conformance/.
ELSEWHERE = ("torchrun", "submitit_slurm", "loader.python", "glob(")


def blocks(language):
    """docs/adapters.md needs its package installed, and has a test of its own."""
    pages = [page for page in PAGES if page.name != "adapters.md"]
    found = ((page, re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)) for page in pages)
    return [pytest.param(text, id=f"{page.stem}-{n}") for page, texts in found for n, text in enumerate(texts, start=1)]


def made_small(words):
    text, small = " ".join(words), ["gpus=0", "repeats=1", "batch_size=2", f"dataset.samples={IMAGES}"]
    small += [] if "dataset.path" in text else ["dataset.image_size=16"]
    small += [] if "protocol=" in text else ["protocol.seconds=0.05"]
    small += ["tune.trials=3"] if words[0] == "tune" else []
    if words[0] == "scale":
        return [*words, "--ranks", "2,4", "--steps", "20"]
    return [*words, *small] if words[0] in ("run", "diagnose", "tune") else words


@pytest.fixture
def home(tmp_path, monkeypatch):
    """With the data that the docs suppose."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(BIN), prepend=os.pathsep)
    write(tmp_path / "train.py", b"import loaderbench\nfor batch in loaderbench.watch(range(1000)): pass\n")
    pictures = [tiny.encode(tiny.picture(seed)) for seed in range(IMAGES)]
    for id, picture in enumerate(pictures):
        write(tmp_path / "photos" / ("dog", "truck", "cat")[id % 3] / f"{id}.jpg", picture)
        write(tmp_path / "coco" / "images" / f"{id}.jpg", picture)
    write_tar(tmp_path / "shards" / "train-000.tar", {f"{id}.jpg": picture for id, picture in enumerate(pictures)})
    coco = {
        "images": [{"id": id, "file_name": f"{id}.jpg"} for id in range(IMAGES)],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [1, 2, 10, 20]}],
    }
    write(tmp_path / "coco" / "annotations.json", json.dumps(coco).encode())
    return tmp_path


def add_other_modalities(home):
    require_extra("text", "audio", "video")
    write(home / "corpus.jsonl", b'{"question": "Why?", "answer": "So."}\n' * IMAGES)
    for modality, name in {"audio": "recordings", "video": "clips"}.items():
        (case,) = find_modality(modality).conformance_cases("basics", home)
        case.keys["dataset.path"].rename(home / name)
    recording = min(home.glob("recordings/**/*.wav")).read_bytes()
    rows = [f"{write(home / 'cv' / 'clips' / f'{id}.wav', recording).name}\t{'fm'[id % 2]}" for id in range(IMAGES)]
    write(home / "cv" / "train.tsv", "\n".join(["path\tgender", *rows]).encode())


def add_results(home, text):
    for name in set(re.findall(r"results/(\w+)", text)):
        folder = save(home / "results" / f"{name}-run", trials(*around(100)))
        (home / "results" / name).symlink_to(folder)
        if f"{name}.csv" in text:
            shutil.copy(publish([folder], folder).with_name("trials.csv"), home / "results" / f"{name}.csv")
        if f"{name}/best.yaml" in text:
            (folder / "best.yaml").write_text(f"dataset: folder\ndataset.path: {home / 'photos'}\n")


@pytest.fixture
def aws_profile(home, monkeypatch):
    """The profile `work` leads to a MinIO of this test's."""
    require_minio()
    with closing(Server(home / "theirs")) as server:
        access = server.access
        access.client().create_bucket(Bucket="my-bucket")
        for file in home.glob("photos/*/*"):
            access.client().put_object(Bucket="my-bucket", Key=str(file.relative_to(home)), Body=file.read_bytes())
        keys = f"aws_access_key_id={access.access_key}\naws_secret_access_key={access.secret_key}"
        monkeypatch.setenv("AWS_CONFIG_FILE", str(write(home / "aws", f"[profile work]\n{keys}\n".encode())))
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", access.endpoint)
        yield


@pytest.mark.parametrize("block", blocks("sh"))
@pytest.mark.slow
def test_the_commands_run(block, home, command, request):
    add_results(home, block)
    if "dataset=text" in block or "dataset=audio" in block:
        add_other_modalities(home)
    if "s3://" in block or "minio" in block:
        request.getfixturevalue("aws_profile")
    for program, *words in (shlex.split(line, comments=True) for line in block.splitlines()):
        is_elsewhere = any(sign in block for sign in ELSEWHERE)
        if program == "make":
            subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True)
        elif "loaderbench" in (program, *words):
            words = [*words[words.index("run") :], "--cfg", "job"] if is_elsewhere else words
            done = command(shlex.join(made_small(words)))
            assert done.returncode == 0, done
        else:
            assert is_elsewhere


@pytest.mark.usefixtures("command")
@pytest.mark.parametrize("block", blocks("python"))
@pytest.mark.slow
def test_the_programs_run(block, home, capsys):
    add_results(home, block)
    supposed = {"my_loader": [[0, 1]] * 10_000, "my_training_step": lambda batch: time.sleep(0.001)}
    exec(block, supposed)
    assert bool(capsys.readouterr().out) == ("print(" in block)


@pytest.mark.parametrize(
    ("keys", "count"), [("experiment=mine", 7), ("experiment=fed", 3), ("-m dataset=pets,random", 2)]
)
def test_the_yaml_files_compose(home, command, keys, count):
    for block in blocks("yaml"):
        (text,) = block.values
        write(home / re.search(r"# (own/[\w/.]+)", text)[1], text.encode())
    done = command(f"run --config-dir own {keys} --cfg job")
    assert done.stdout.count("\nworkers: ") == count, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_named_benchmarks_exist(page):
    text = page.read_text()
    for name in re.findall(r"benchmarks/\w+\.py", text):
        assert (ROOT / name).is_file()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
