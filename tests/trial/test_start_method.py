import pickle
import sys

from loaderbench.loaders.setup.environments import Installation
from loaderbench.trial.job import Ranks, Request
from loaderbench.trial.server import Host

AS_IN_PYTHON_3_14 = """
from multiprocessing import context
context._default_context._default_context = context._concrete_contexts["forkserver"]
"""
TASKS = """
import multiprocessing
from loaderbench.trial.job import Outcome

def leaves_it(job, context):
    return Outcome(message=multiprocessing.get_start_method())

def chooses(job, context):
    multiprocessing.set_start_method("spawn")
    return leaves_it(job, context)
"""


def test_workers_are_forked_unless_the_users_code_chooses(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AS_IN_PYTHON_3_14)
    (tmp_path / "tasks.py").write_text(TASKS)
    with Host() as host:
        server = host.server(Installation(sys.executable, "", {"PYTHONPATH": str(tmp_path)}))
        for task, method in (("leaves_it", "fork"), ("chooses", "spawn")):
            request = Request(
                task=f"{tmp_path}/tasks.py:{task}", job=pickle.dumps(None), ranks=Ranks(), environment={}, timeout_s=60
            )
            assert server.run(request).message == method
