"""The arithmetic on made-up readings, and the meter on real threads and processes, by CPU clocks alone."""

import subprocess
import sys
import threading
import time

import pytest

from loaderbench.ranks.communicator import Communicator
from loaderbench.timing.aggregator import Aggregator
from loaderbench.timing.batches import BatchReader
from loaderbench.timing.cpu_costs import cpu_costs
from loaderbench.timing.cpu_meter import CpuMeter, CpuReading
from loaderbench.timing.loop import Epoch, Loop, pack_step
from loaderbench.timing.protocols import Method, Timing
from loaderbench.timing.window import Queue, Window

START_S = 5.0


def epoch_of(batches, made=lambda step: step + 1, in_threads=False, relay_ms=0.0, ended=False, start_s=START_S):
    """Batches of 10. A sample costs 1 ms in the workers, which have `made` so many batches, and 0.1 ms to receive."""

    def reading(step, batches_made, skipped=0):
        work_s, relay_s = start_s + batches_made / 100, relay_ms * (step + 1) / 100
        threads = {1: relay_s} | ({2: work_s} if in_threads else {})
        consumer_s = (step + 1 + skipped / 10) / 1000
        return CpuReading(step, skipped, consumer_s, sum(threads.values()), 0 if in_threads else work_s, threads)

    epoch = Epoch(started=0, ended=batches if ended else None, edges=[CpuReading(-1, 0, 0, 0, 0, {})])
    for step in range(batches):
        epoch.steps.frombytes(pack_step(step, step + 1, step + 1, step + 1, 10))
        epoch.ids.append(None)
        epoch.readings.append(reading(step, min(made(step), batches) if ended else made(step)))
    if ended:
        epoch.edges.append(reading(batches - 1, batches))
    elif (ahead := made(batches - 1) - batches) > 2:
        epoch.emptied = reading(batches - 1, batches + ahead, 10 * ahead)
    return epoch


def costs(ranks, timed_as, *windows, burst=1, **method):
    aggregator = Aggregator(ranks, Timing(timed_as, list(windows)))
    found = cpu_costs(aggregator, Method(protocol="steady", queue=Queue(2 * burst, burst), **method))
    return [found.get(f"{part}_ms_per_sample") for part in ("cpu", "consumer", "serial")]


def test_a_window_leaves_out_start_up_and_adds_up_the_ranks():
    assert costs([[epoch_of(40)], [epoch_of(40)]], "steady", Window(0, 10, 30)) == pytest.approx([1.1, 0.1, 0.1])


def test_a_queue_that_fills_within_the_window_is_not_charged_to_its_samples():
    filling = epoch_of(40, made=lambda step: step + 1 + step // 4)
    assert costs([[filling]], "steady", Window(0, 10, 30))[0] == pytest.approx(1.1)


def test_whole_epochs_count_the_workers_of_each_but_not_the_first_start():
    epochs = [epoch_of(10, ended=True), epoch_of(10, ended=True, start_s=0.05)]
    assert costs([epochs], "epochs", Window(0), Window(1)) == pytest.approx([1.6, 0.1, 0.1])


def test_remote_data_is_charged_by_its_first_epoch_and_not_by_a_cached_one():
    epochs = [epoch_of(10, ended=True), epoch_of(10, made=lambda step: 0, ended=True, start_s=0.05)]
    assert costs([epochs], "epochs", Window(0), Window(1), once=True)[0] == pytest.approx(1.1)


def test_an_only_epoch_is_read_over_whole_bursts():
    bursty = epoch_of(19, made=lambda step: step // 4 * 4 + 4, ended=True)
    assert costs([[bursty]], "epochs", Window(0), burst=4, once=True) == pytest.approx([1.1, 0.1, 0.1])


def test_an_epoch_of_one_batch_states_no_bound():
    assert costs([[epoch_of(1, ended=True, start_s=0)]], "epochs", Window(0)) == pytest.approx([1.1, 0.1, None])


@pytest.mark.parametrize(("in_threads", "serial_ms"), [(False, 0.4), (True, 0.1)])
def test_a_thread_bounds_the_speed_only_beside_worker_processes(in_threads, serial_ms):
    epoch = epoch_of(40, in_threads=in_threads, relay_ms=0.4)
    assert costs([[epoch]], "steady", Window(0, 10, 30)) == pytest.approx([1.5, 0.1, serial_ms])


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def test_the_training_thread_is_charged_for_the_loader_and_not_for_the_step():
    meter = CpuMeter()
    loader = (burn(0.01) or [0] * 10 for _ in range(5))
    loop = Loop(loader, lambda batch: burn(0.02), BatchReader(count=len), Communicator(), meter=meter)
    loop.start_epoch()
    loop.finish_epoch()
    start, end = loop.epochs[0].edges
    assert end.consumer_s - start.consumer_s == pytest.approx(0.05, abs=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a clock for each thread")
def test_ended_threads_and_processes_count_and_those_left_out_do_not():
    meter, go, burnt, leave = CpuMeter(), threading.Event(), threading.Event(), threading.Event()
    with meter.leaving_out_new_threads():
        model = threading.Thread(target=lambda: (go.wait(), burn(0.2), burnt.set(), leave.wait()))
        model.start()
    start = meter.read_untimed(0, 0)
    go.set()
    burnt.wait()
    worker = threading.Thread(target=burn, args=(0.1,))
    worker.start()
    worker.join()
    subprocess.run([sys.executable, "-Sc", "import time\nwhile time.process_time() < 0.2: pass"], check=True)
    end = meter.read_untimed(0, 0)
    leave.set()
    assert end.threads_s - start.threads_s == pytest.approx(0.1, abs=0.03)
    assert 0.2 <= end.children_s - start.children_s < 0.35


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a clock for each thread")
def test_a_thread_that_lives_for_part_of_an_epoch_keeps_its_time():
    meter, burnt, leave = CpuMeter(), threading.Event(), threading.Event()
    meter.read_at_arrival(0.0, 5, 0)
    meter.read_untimed(-1, 0)
    receiver = threading.Thread(target=lambda: (burn(0.05), burnt.set(), leave.wait()))
    receiver.start()
    burnt.wait()
    meter.read_at_arrival(1000.0, 0, 0)
    leave.set()
    receiver.join()
    assert meter.read_at_arrival(1000.1, 1, 0).by_thread[receiver.native_id] >= 0.05
