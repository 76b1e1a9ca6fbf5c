"""The MinIO that loaderbench runs itself: finding or installing the program, and a server for one sweep.

A server's home is `data_dir/minio/N`. It holds `objects`, their `inventories`, a `log`, and the mark that we made it.
"""

import fcntl
import http.client
import itertools
import logging
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil
from filelock import FileLock
from platformdirs import user_cache_path

from loaderbench.datasets.cache import Inventory, file_sizes
from loaderbench.datasets.location import S3Access
from loaderbench.errors import Unavailable
from loaderbench.processes import cpu_seconds, end_session, free_port, is_running, start_daemon
from loaderbench.storage.access import StorageError
from loaderbench.storage.secrets import remember, scrub

log = logging.getLogger(__name__)

INSTALLERS = ("micromamba", "mamba", "conda")
START_S = 60
MARK = "made-by-loaderbench"
_OF_AN_OBJECT = re.compile(r"(^|/)(xl\.meta|[0-9a-f-]{36}/part\.\d+)$")  # KEY/xl.meta, and if large KEY/UUID/part.N
SETTINGS = {
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
    "MINIO_CALLHOME_ENABLE": "off",
    "MINIO_API_ODIRECT": "off",  # or large objects would bypass the page cache, and cache=warm would be cold
    "MINIO_SCANNER_SPEED": "slowest",  # its walk over all objects would take CPU and warm a cold cache
    "_MINIO_SCANNER": "off",
}


def find_minio() -> Path | None:
    for folder in (None, *(prefix / "bin" for prefix in _prefixes())):
        if found := shutil.which("minio", path=folder):
            return Path(found).absolute()
    return None


def install_minio() -> None:
    """Get conda-forge's build, unless there is a MinIO already."""
    if find_minio():
        return
    installer = next(filter(None, map(shutil.which, INSTALLERS)), None)
    if installer is None:
        raise Unavailable(
            "MinIO comes from conda-forge, and micromamba, mamba and conda are all missing: "
            "install one of them, or put a `minio` program on PATH."
        )
    in_environment, in_cache = _prefixes()
    prefix = in_environment if sys.prefix != sys.base_prefix and os.access(sys.prefix, os.W_OK) else in_cache
    with FileLock(prefix.with_suffix(".lock")):
        if find_minio():
            return
        if os.path.lexists(prefix):
            raise Unavailable(f"{prefix} is in the way, and holds no MinIO: move or delete it, or put `minio` on PATH.")
        log.info("Installing MinIO into %s", prefix)
        options = ["--yes", "--quiet", "--prefix", str(prefix), "--override-channels", "--channel", "conda-forge"]
        done = None
        try:
            done = subprocess.run([installer, "create", *options, "minio-server"], capture_output=True, text=True)
        finally:
            if done is None or done.returncode or not find_minio():
                shutil.rmtree(prefix, ignore_errors=True)
    if not find_minio():
        said = " ".join(scrub(done.stderr or done.stdout).split())[-400:]
        raise Unavailable(f"{Path(installer).name} could not install minio-server ({said}): put `minio` on PATH.")


def _prefixes() -> tuple[Path, Path]:
    return Path(sys.prefix) / "minio", user_cache_path("loaderbench") / "minio-server"


class Server:
    """On loopback, with generated keys. It ends with `close` or with this process."""

    def __init__(self, data_dir: Path) -> None:
        program = find_minio()
        if program is None:
            raise Unavailable("MinIO is not installed: run `loaderbench install minio`, or set storage.endpoint.")
        port = free_port()
        self.access = S3Access(secrets.token_hex(10), secrets.token_hex(20), endpoint=f"http://127.0.0.1:{port}")
        remember(self.access.access_key, self.access.secret_key)
        environment = {name: value for name, value in os.environ.items() if "MINIO_" not in name} | SETTINGS
        environment |= {"MINIO_ROOT_USER": self.access.access_key, "MINIO_ROOT_PASSWORD": self.access.secret_key}
        try:
            home, log_file = _claim_home(data_dir.absolute() / "minio")
        except OSError as error:
            raise StorageError(f"MinIO cannot write to {data_dir} ({error.strerror}): set data_dir.") from None
        self.objects, self._log = home / "objects", home / "log"
        # MinIO makes its settings anew at each start, and damaged ones would stop it from starting.
        shutil.rmtree(self.objects / ".minio.sys", ignore_errors=True)
        options = ["--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", str(home / "certs")]
        with log_file:  # the server inherits its lock, so the home stays claimed for as long as the server lives
            log_file.truncate(0)
            command = [str(program), "server", *options, str(self.objects)]
            self._daemon = start_daemon(command, stdout=log_file, stderr=log_file, env=environment)
        try:
            self.process = psutil.Process(self._daemon.pid)
            self._wait_until_ready(port)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def checking(self, prefix: str) -> Iterator[None]:
        """Around an upload. MinIO goes on listing an object whose bytes the disk has lost, so these are removed."""
        folder, file = self.objects / prefix, inventory_of(self.objects / prefix, self.objects)
        inventory = Inventory.load(file)
        if inventory is None:  # an upload that broke off, so no object can be trusted
            damaged = list(file_sizes(folder, follow_links=False)) if folder.is_dir() else []
        else:
            damaged = inventory.damaged(folder)
        for path in (folder / name for name in damaged if _OF_AN_OBJECT.search(name)):
            remove_object(path.parent if path.name == "xl.meta" else path.parents[1])
        yield
        if damaged or inventory is None:
            Inventory.take(folder, only=_OF_AN_OBJECT).save(file)

    def cpu_s(self) -> float | None:
        return None if self.death() else cpu_seconds([self.process])

    def death(self) -> str | None:
        """How the server ended, or None while it runs."""
        if is_running(self.process):
            return None
        status = self._daemon.wait()  # `poll` would miss it while its last threads are still ending
        if status < 0:
            return f"killed by signal {-status}"
        said = " ".join(scrub(self._log.read_text(errors="replace")).split())[-400:]
        return f"exit status {status}: {said}" if said else f"exit status {status}"

    def close(self) -> None:
        end_session(self._daemon)  # objects are written atomically, so a kill is safe

    def _wait_until_ready(self, port: int) -> None:
        deadline = time.monotonic() + START_S
        while time.monotonic() < deadline:
            if death := self.death():
                raise StorageError(f"MinIO did not start ({death}).")
            probe = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
            with closing(probe), suppress(OSError, http.client.HTTPException):
                probe.request("GET", "/minio/health/cluster")
                if probe.getresponse().status == 200:
                    return
            time.sleep(0.03)
        raise StorageError(f"MinIO was not ready after {START_S} s: see {self._log}.")


def inventory_of(upload: Path, objects: Path) -> Path:
    """Where the inventory of a folder in a home's `objects` lies."""
    return objects.with_name("inventories") / upload.relative_to(objects)


def remove_object(folder: Path) -> None:
    """Delete the files in which MinIO keeps an object, and nothing else."""
    if folder.is_dir():
        Inventory.take(folder, only=_OF_AN_OBJECT).remove_from(folder)


def is_our_home(home: Path) -> bool:
    """`data_dir/minio` may also be the data folder of the user's own MinIO."""
    with suppress(OSError):
        return not home.is_symlink() and (home / MARK).read_bytes() == os.fsencode(home.name)
    return False


def claim(home: Path) -> IO[bytes] | None:
    """The home's log, locked until it is closed, or None if a server has it. Two servers must not share a home."""
    file = (home / "log").open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def _claim_home(root: Path) -> tuple[Path, IO[bytes]]:
    """The first home that is ours and free, made if need be."""
    root.mkdir(parents=True, exist_ok=True)
    homes = (root / str(number) for number in itertools.count())
    while True:
        home = next(homes)
        with suppress(FileExistsError):
            home.mkdir()
            (home / MARK).write_text(home.name)
        if is_our_home(home) and (log_file := claim(home)):
            return home, log_file
