"""Finds or installs the MinIO program."""

import fcntl
import http.client
import itertools
import logging
import os
import secrets
import shutil
import signal
import socket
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

from loaderbench.datasets.cache import Inventory
from loaderbench.datasets.location import S3Access
from loaderbench.errors import Unavailable
from loaderbench.storage import parent_watchdog
from loaderbench.storage.access import StorageError
from loaderbench.storage.secrets import remember, scrub

log = logging.getLogger(__name__)

INSTALLERS = ("micromamba", "mamba", "conda")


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
        log.info("Installing MinIO into %s", prefix)
        shutil.rmtree(prefix, ignore_errors=True)  # left by an installer that was stopped
        options = ["--yes", "--quiet", "--prefix", str(prefix), "--override-channels", "--channel", "conda-forge"]
        done = subprocess.run([installer, "create", *options, "minio-server"], capture_output=True, text=True)
    if done.returncode or not find_minio():
        said = " ".join(scrub(done.stderr or done.stdout).split())[-400:]
        raise Unavailable(f"{Path(installer).name} could not install minio-server ({said}): put `minio` on PATH.")


def _prefixes() -> tuple[Path, Path]:
    return Path(sys.prefix) / "minio", user_cache_path("loaderbench") / "minio-server"


START_S = 60
SETTINGS = {
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
    "MINIO_CALLHOME_ENABLE": "off",
    "MINIO_API_ODIRECT": "off",  # or large objects would pass the page cache by, and `warm` would not be
    "MINIO_SCANNER_SPEED": "slowest",  # its walk over all objects would take CPU and warm a cold cache
    "_MINIO_SCANNER": "off",
}


class Server:
    def __init__(self, data_dir: Path) -> None:
        program = find_minio()
        if program is None:
            raise Unavailable("MinIO is not installed: run `loaderbench install minio`, or set storage.endpoint.")
        port = _free_port()
        self.access = S3Access(secrets.token_hex(10), secrets.token_hex(20), endpoint=f"http://127.0.0.1:{port}")
        remember(self.access.access_key, self.access.secret_key)
        environment = {name: value for name, value in os.environ.items() if "MINIO_" not in name} | SETTINGS
        environment |= {"MINIO_ROOT_USER": self.access.access_key, "MINIO_ROOT_PASSWORD": self.access.secret_key}
        try:
            home, lock = _claim(data_dir.absolute() / "minio")
        except OSError as error:
            raise StorageError(f"MinIO cannot write to {data_dir} ({error.strerror}): set data_dir.") from None
        self.objects, self._log = home / "objects", home / "log"
        # Its own settings are made anew at each start. Kept, a damaged one would stop it from starting.
        shutil.rmtree(self.objects / ".minio.sys", ignore_errors=True)
        options = ["--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", str(home / "certs")]
        with lock, self._log.open("wb") as log:
            self._watchdog = subprocess.Popen(
                [
                    sys.executable,
                    "-I",
                    "-S",
                    parent_watchdog.__file__,
                    str(program),
                    "server",
                    *options,
                    str(self.objects),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                pass_fds=[lock.fileno()],  # the folder stays claimed for just as long as the server lives
                start_new_session=True,  # the watchdog must outlive a kill of our process group, to end the server
            )
        try:
            self.process = self._wait_until_ready(port)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def checking(self, prefix: str) -> Iterator[None]:
        """Around an upload. MinIO goes on listing an object whose bytes its disk has lost, so such ones are removed."""
        folder, file = self.objects / prefix, self.objects.parent / "inventories" / prefix
        inventory = Inventory.load(file)
        damaged = inventory.damaged(folder) if inventory else []
        if inventory is None:  # an upload that broke off, or one that cannot be checked
            shutil.rmtree(folder, ignore_errors=True)
        for path in (folder / name for name in damaged):  # an object is KEY/xl.meta, and if large KEY/VERSION/part.N
            shutil.rmtree(path.parent if path.name == "xl.meta" else path.parents[1], ignore_errors=True)
        yield
        if damaged or inventory is None:
            Inventory.take(folder).save(file)

    def cpu_s(self) -> float | None:
        with suppress(psutil.Error):
            times = self.process.cpu_times()
            return times.user + times.system
        return None

    def death(self) -> str | None:
        """How the server ended, or None while it runs."""
        status = self._watchdog.poll()
        if status is None:
            return None
        if status < 0 or status > 128:
            return f"killed by signal {abs(status) % 128}"
        said = " ".join(scrub(self._log.read_text(errors="replace")).split())[-400:]
        return f"exit status {status}: {said}" if said else f"exit status {status}"

    def close(self) -> None:
        if self._watchdog.returncode is None or self._watchdog.returncode < 0:
            # The whole group, in case the watchdog alone was killed. Objects are written atomically, so this is safe.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._watchdog.pid, signal.SIGKILL if self._watchdog.returncode else signal.SIGTERM)
        self._watchdog.communicate()

    def _wait_until_ready(self, port: int) -> psutil.Process:
        assert self._watchdog.stdout is not None
        pid = self._watchdog.stdout.readline()
        deadline = time.monotonic() + START_S
        while time.monotonic() < deadline:
            if death := self.death():
                raise StorageError(f"MinIO did not start ({death}).")
            probe = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
            with closing(probe), suppress(OSError, http.client.HTTPException, psutil.Error):
                probe.request("GET", "/minio/health/cluster")
                if probe.getresponse().status == 200:
                    return psutil.Process(int(pid))
            time.sleep(0.03)
        raise StorageError(f"MinIO was not ready after {START_S} s: see {self._log}.")


def _claim(root: Path) -> tuple[Path, IO[str]]:
    """The first folder that no other server is using, and the lock on it. Two servers must not share one."""
    homes = (root / str(number) for number in itertools.count())
    while True:
        home = next(homes)
        home.mkdir(parents=True, exist_ok=True)
        lock = (home / "lock").open("w")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
        else:
            return home, lock


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
