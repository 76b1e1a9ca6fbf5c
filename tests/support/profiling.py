"""Training loops whose waits are known, and the recorder around them."""

import functools
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType

import torch

from loaderbench.profile.analysis.summary import summarise
from loaderbench.profile.recorder.hooks import Recorder
from loaderbench.profile.session.collector import open_session


class Clock:
    """Stands in for `time`: only sleeping moves it."""

    def __init__(self):
        self.now = time.monotonic()

    def sleep(self, seconds):
        self.now += seconds


class Slow(torch.utils.data.Dataset):
    def __init__(self, length, seconds=0.0, transform=lambda sample: sample):
        self.length, self.seconds, self.transform = length, seconds, transform

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds(index) if callable(self.seconds) else self.seconds)
        return self.transform(torch.full((3,), float(index))), index


@contextmanager
def recording(**options):
    """Yields the session, which reads only when it is asked to."""
    with open_session(**options) as session:
        recorder = session.recorder = Recorder(session.folder)
        recorder.start()
        try:
            yield session
        finally:
            recorder.stop()


def train(loader, step_s=0.0, epochs=1):
    for _ in range(epochs):
        for _ in loader:
            torch.ones(1, requires_grad=True).sum().backward()
            time.sleep(step_s)


def profile_of(loader, step_s=0.0, epochs=1):
    """`loader` may be a function that makes one, if that must happen under the recorder."""
    with recording() as session:
        train(loader() if isinstance(loader, FunctionType) else loader, step_s, epochs)
        session.recorder.flush()
        profile = summarise(session)
    assert not profile.problems
    return profile


def again_if_stalled(test):
    """For shares of a second or two of real time, which one stall of the host can tip. A fault fails both times."""

    @functools.wraps(test)
    def run(**arguments):
        try:
            return test(**arguments)
        except AssertionError as error:
            warnings.warn(f"It is measured again, after: {error}", stacklevel=1)
        return test(**arguments)

    return run


def marked(mark):
    """The number of the line in the caller's file that ends in this comment."""
    lines = Path(sys._getframe(1).f_code.co_filename).read_text().splitlines()
    return next(number for number, line in enumerate(lines, start=1) if line.endswith(f"  # {mark}"))


def codes(profile):
    return [finding.code for finding in profile.findings]


# The start of a script that does without torch, and so starts at once.
LOOP = """
import atexit, os, pathlib, shutil, signal, subprocess, sys, threading, time, loaderbench
def train(steps, each=lambda step: None):
    for step in loaderbench.watch(range(steps), count=lambda batch: 8):
        time.sleep(0.002)
        each(step)
"""
TORCH = """
import os, pathlib, random, sys, threading, time, numpy as np, torch
from torch.utils.data import DataLoader
weight = torch.ones(1, requires_grad=True)
def step(seconds=0.005):
    weight.sum().backward()
    time.sleep(seconds)
"""


def script(text, folder=Path(), start=LOOP):
    (folder / "train.py").write_text(start + text)
    return sys.executable, "train.py"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
