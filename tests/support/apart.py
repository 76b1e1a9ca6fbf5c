"""Calls a test's function where a library's trials run: in its interpreter, contained, and in a fresh process."""

import pickle

from libraries import require
from loaderbench import user_code
from loaderbench.loaders.registry import find_adapter
from loaderbench.trial.environment import contained
from loaderbench.trial.job import Outcome, Ranks, Request


class NotOk(Exception):
    """`STATUS: MESSAGE`, as a row would have them."""


class Apart:
    def __init__(self, host, name):
        self.host, self.name = host, name

    def __call__(self, function, *arguments):
        outcome = self.outcome(function, *arguments)
        if outcome.status != "ok":
            print(outcome.log)
            raise NotOk(f"{outcome.status}: {outcome.message}")
        return outcome.metrics["returned"]

    def outcome(self, function, *arguments):
        job = pickle.dumps((f"{function.__code__.co_filename}:{function.__name__}", arguments))
        environment = contained(find_adapter(self.name).package, None)
        request = Request(task=f"{__file__}:run", job=job, ranks=Ranks(), environment=environment, timeout_s=240)
        return self.host.server(require(self.name)).run(request)


def run(job, context):
    reference, arguments = job
    return Outcome(metrics={"returned": user_code.load(reference)(*arguments)})
