import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from commands import eventually
from loaderbench import processes

PARENT = """
import os, time
from loaderbench import processes
me = os.getpid()
{start}
print(pid, flush=True)
time.sleep(600)
"""
STARTS = {
    "daemon": "pid = processes.start_daemon(['sleep', '600']).pid",
    "fork": "if not (pid := os.fork()): processes.die_with_parent(me); time.sleep(600)",
    "fork outside Linux": "processes.sys.platform = 'darwin'\n"
    "if not (pid := os.fork()): processes.die_with_parent(me); time.sleep(600)",
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_a_child_does_not_outlive_a_parent_that_is_killed(start):
    with subprocess.Popen([sys.executable, "-P", "-c", PARENT.format(start=start)], stdout=subprocess.PIPE) as parent:
        family = processes.tree(int(parent.stdout.readline()))
        assert processes.is_running(family[0])
        parent.kill()
    eventually(lambda: not any(map(processes.is_running, family)))


def test_a_daemon_is_the_program_itself_and_its_arguments_stay_text(tmp_path):
    script, text = "import os, sys; print(os.getpid(), sys.argv[1]); sys.exit(3)", "a b; $(touch x) '"
    daemon = processes.start_daemon([sys.executable, "-c", script, text], stdout=subprocess.PIPE, cwd=tmp_path)
    assert daemon.stdout.read().decode() == f"{daemon.pid} {text}\n"
    assert daemon.wait() == 3
    processes.end_session(daemon)


def test_ending_a_session_reaches_a_process_that_left_its_group_and_lost_its_parent():
    script = "import os, time\nif not os.fork(): os.setpgid(0, 0); print(os.getpid(), flush=True); time.sleep(600)"
    daemon = processes.start_daemon([sys.executable, "-c", script], stdout=subprocess.PIPE)
    orphan = psutil.Process(int(daemon.stdout.readline()))
    daemon.wait()
    os.kill(orphan.pid, signal.SIGSTOP)
    processes.end_session(daemon)
    assert not processes.is_running(orphan)


def test_a_free_port_goes_to_nobody_else_before_its_server_starts():
    ports = {processes.free_port() for _ in range(50)}
    for _ in range(5000):  # some 35 of these would take a port that had only been let go
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in ports
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()


READER = """
import mmap, os, sys, tempfile
file = tempfile.TemporaryFile(dir=sys.argv[1])
file.write(b"x" * 20_000_000)
file.flush()
mapped = mmap.mmap(file.fileno(), 0, getattr(mmap, sys.argv[2]))
input("\\n")
mapped[::4096]
input("\\n")
kept = b"x" * 30_000_000
input("\\n")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells a file's pages from the others")
@pytest.mark.parametrize("mapping", ["MAP_SHARED", "MAP_PRIVATE"])
@pytest.mark.parametrize("folder", [".", "/dev/shm"])
def test_private_memory_counts_the_heap_and_no_mapped_file(tmp_path, folder, mapping):
    command, readings = [sys.executable, "-c", READER, folder, mapping], []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=tmp_path, bufsize=0) as reader:
        process = psutil.Process(reader.pid)
        while reader.stdout.readline():
            readings.append(processes.private_mb(process))
            reader.stdin.write(b"\n")
    assert [mb - readings[0] for mb in readings] == pytest.approx([0, 0, 30], abs=3)
    assert processes.private_mb(process) == 0
