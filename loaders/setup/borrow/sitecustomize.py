"""Lends loaderbench and its dependencies to an interpreter of the user's, behind the packages that it has itself.

Python runs this file at start-up because its folder is on PYTHONPATH. The lent folders cannot go on PYTHONPATH
themselves: they would come first, and their `.pth` files would not be read.
"""

import importlib
import os
import site
import sys
from contextlib import suppress
from importlib.machinery import PathFinder

# An editable install may be a finder that Python asks only after searching sys.path, where a lent copy would win.
sys.meta_path.sort(key=lambda finder: finder is PathFinder)
for folder in filter(None, os.environ.get("LOADERBENCH_LENT", "").split(os.pathsep)):
    site.addsitedir(folder)

# This file hides the interpreter's own, which must still run.
sys.path.remove(os.path.dirname(__file__))  # noqa: PTH120
_this = sys.modules.pop(__name__)
with suppress(ModuleNotFoundError):
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _this)
