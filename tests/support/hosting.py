"""Throwaway environments and tiny wheels, so that installing can be tested without a registry or a trace in ours."""

import os
import subprocess
import venv
import zipfile
from pathlib import Path

from loaderbench.loaders.setup import environments as isolated

ADAPTERS = """
from loaderbench.loaders.adapter import Support
from loaderbench.loaders.adapter import Package
from loaderbench.loaders.pytorch import PyTorch


def adapter(distribution, *requirements, **fields):
    package = Package(distribution, (distribution,), requirements or (f"{distribution}==1.0",), **fields)
    knobs = {"prefetch": 2, "persistent_workers": True}
    return type(distribution, (PyTorch,), {"package": package, "knobs": knobs})


fits = adapter("fits")
clashes = adapter("clashes", isolated=True)
greedy = adapter("greedy")
halfway = adapter("halfway", "fits==1.0", isolated=True, without_dependencies=("halfway==1.0",))
alien = adapter("alien", platforms=("plan9-mips",))
needy = adapter("needy", lacks=lambda: "It needs a kiln: run `sudo apt-get install kiln`.")
elsewhere = adapter(
    "elsewhere",
    "fits==1.0",
    without_dependencies=("elsewhere==1.0",),
    build_environment=lambda scratch: {"PIP_FIND_LINKS": __import__("os").environ["OTHER_WHEELS"]},
)
alien.supports = Support(filter=None, detection=False, remote=False, modalities=("image",))
"""
NAMES = ("fits", "clashes", "greedy", "halfway", "alien", "needy", "elsewhere", "broken")


def files_of(name, version, requires=(), code=""):
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    files = {
        f"{name}.py": f"__version__ = {version!r}\n{code}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])}


def wheel(folder, name, version, requires=()):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, text in files_of(name, version, requires).items():
            archive.writestr(path, text)


def put(environment, files):
    for path, text in files.items():
        file = isolated.site_folder(environment) / path
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)


def plain_venv(folder, **versions):
    venv.create(folder, symlinks=True)
    for name, version in versions.items():
        put(folder, files_of(name, version))
    return folder


class Host:
    """An environment that has all of ours, and the adapters above as another package's."""

    def __init__(self, root):
        self.prefix, self.wheels = plain_venv(root / "host env"), root / "wheels"
        self.python = isolated.interpreter(self.prefix)
        borrowed = "".join(f"import site; site.addsitedir({folder!a})\n" for folder in isolated.our_site_folders())
        points = "[loaderbench.adapters]\n" + "".join(f"{name} = toys:{name}\n" for name in NAMES)
        toys = files_of("toys", "1.0", code=ADAPTERS) | {"toys-1.0.dist-info/entry_points.txt": points}
        put(self.prefix, toys | {"ours.pth": borrowed})
        self.wheels.mkdir()
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")} | {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": self.wheels.as_uri(),
            "PYTHONDONTWRITEBYTECODE": "1",
            "XDG_CACHE_HOME": str(root / "cache"),
        }

    def loaderbench(self, *arguments):
        return self._run(self.python, "import sys, loaderbench.cli.main as cli; sys.exit(cli.main())", *arguments)

    def evaluate(self, code, python=None):
        done = self._run(python or self.python, code)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def environments(self, root=None):
        root = Path(root or self.prefix / "share") / "loaderbench" / "environments"
        return [path for path in root.glob("*") if path.is_dir()]

    def _run(self, python, code, *arguments):
        command = [python, "-P", "-c", code, *map(str, arguments)]
        return subprocess.run(command, env=self.variables, capture_output=True, text=True, timeout=300)
