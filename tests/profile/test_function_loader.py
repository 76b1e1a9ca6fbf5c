"""`--loader FILE:FUNCTION`. The scripts' torch is a stand-in where only its gradient mode matters."""

import subprocess
import sys
from pathlib import Path

import pytest

from loaderbench.cli.profile import main
from loaderbench.errors import UsageError

START = """
import contextlib, functools, inspect, pickle, sys, time
import numpy as np
def batch(size=4):
    time.sleep(0.004)
    return np.zeros((size, 3))
def step():
    time.sleep(0.004)
"""
FORMS = {
    "get_batch": """
def get_batch(size, /, *more, scale=2, **rest):
    assert (more, scale, rest) == ((1,), 2, {"a": 1})
    return batch(size)
assert pickle.loads(pickle.dumps(get_batch)) is get_batch
print(inspect.signature(get_batch), sys.gettrace())
for _ in range(12):
    get_batch(4, 1, a=1), step()
""",
    "decorated": """
def hidden(function):
    return lambda: function()
@hidden
def decorated(size=4, depth=1):
    return batch(size)
for _ in range(12):
    decorated(), step()
""",
    "Batches.next": """
class Base:
    def next(self):
        return batch()
class Batches(Base):
    def next(self):
        return super().next()
batches = Batches()
for _ in range(12):
    batches.next(), step()
""",
    "__next__": """
class Batches:
    def __iter__(self):
        self.left = 6
        return self
    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return batch()
for _ in range(2):
    for _ in Batches():
        step()
""",
    "generate": """
def generate(count):
    try:
        for _ in range(count):
            yield batch()
    finally:
        print("closed")
print(inspect.isgeneratorfunction(generate))
for _ in range(2):
    for _ in generate(6):
        step()
""",
    "expression": """
def expression():
    return (batch() for _ in range(6))
for _ in range(2):
    for _ in expression():
        step()
""",
    "epoch.nested": """
def epoch(size):
    calls = 0
    def nested():
        nonlocal calls
        calls += 1
        return batch(size)
    for _ in range(6):
        nested(), step()
    print(calls)
epoch(4), epoch(4)
""",
    "retried": """
def retried(again=True):
    return retried(False) if again else batch()
for _ in range(12):
    retried(), step()
""",
}


@pytest.mark.parametrize("name", FORMS)
def test_any_kind_of_function_is_timed_exactly_and_behaves_as_before(profiled, name):
    Path("train.py").write_text(START + FORMS[name])
    alone = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, check=True)
    done = profiled(f"--loader train.py:{name}", sys.executable, "train.py")
    assert (done.status, done.out, done.problems) == (0, alone.stdout, []), done.err
    (loader,) = done.loaders
    assert (loader["batches"], loader["samples"], loader["kind"]) == (12, 48, name.rpartition(".")[2])
    assert loader["wait_p50_ms"] >= 3.9
    assert loader["step_ms"] >= 4


def test_a_function_that_is_imported_by_name(profiled):
    Path("data.py").write_text(START)
    Path("train.py").write_text("from data import batch as get, step\nwhile True:\n    get(), step()")
    done = profiled("--steps 9 --loader data.py:batch", sys.executable, "train.py")
    assert (done.status, done.problems) == (0, []), done.err
    assert [(each["created_at"], each["batches"]) for each in done.loaders] == [("data.py:4", 9)]


@pytest.mark.parametrize("decorator", ["", "@torch.no_grad()"])
def test_calls_for_validation_are_a_loader_apart_and_no_steps(profiled, decorator):
    """As in nanoGPT, which validates before its first step, and on both splits."""
    text = f"""
import torch
weight = torch.ones(1, requires_grad=True)
{decorator}
def get_batch(split):
    return batch()
for number in range(1000):
    if number % 10 == 0:
        with torch.no_grad():
            for split in ["train"] * 30 + ["val"] * 30:
                get_batch(split)
    get_batch("train")
    weight.sum().backward(), step()
"""
    Path("train.py").write_text(START + text)
    done = profiled("--steps 25 --loader train.py:get_batch", sys.executable, "train.py")
    assert (done.status, done.problems) == (0, []), done.err
    assert [each["batches"] for each in done.loaders] == [25, 90, 90]
    assert done.loaders[0]["step_ms"] < 20


@pytest.mark.parametrize(
    ("name", "message"),
    [("get_bach", "Unknown function 'get_bach': did you mean get_batch"), ("x", "choose from batch, step, get_batch")],
)
def test_a_wrong_name_is_refused_before_the_script_runs(tmp_path, name, message):
    (script := tmp_path / "train.py").write_text(START + FORMS["get_batch"])
    with pytest.raises(UsageError, match=message):
        main(["--loader", f"train.py:{name}", "--", sys.executable, str(script)])


def test_a_function_that_is_never_called_is_a_problem(profiled):
    Path("train.py").write_text(START)
    done = profiled("--loader train.py:batch", sys.executable, "train.py")
    assert done.problems[0].startswith("No training batch came from train.py:batch.")
