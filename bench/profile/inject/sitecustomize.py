"""Starts the recorder in every Python process of a profiled command, because this folder is on its PYTHONPATH.

Any version of Python may run this file, so it uses only old syntax. It imports loaderbench by its own path, since the
script's environment may have none, or another version.
"""

import importlib
import os
import sys

_here = os.path.dirname(__file__)  # noqa: PTH120
sys.path[:] = [folder for folder in sys.path if folder != _here]

try:
    from importlib.util import module_from_spec, spec_from_file_location
    from pathlib import Path

    _spec = spec_from_file_location("loaderbench", Path(_here).parents[1] / "__init__.py")
    if _spec and _spec.loader and sys.hexversion >= 0x030A0000:
        sys.modules["loaderbench"] = module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules["loaderbench"])
        importlib.import_module("loaderbench.profile.recorder.hooks").start_from_environment()
except Exception:  # the job goes on unrecorded, and the answer says that no loader was seen
    pass

# This file shadows the user's own sitecustomize, which must still run.
_this = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)
