"""Writes fix.py: the modules that apply a plan, joined into one file that needs nothing of loaderbench."""

import ast
import pprint
from collections.abc import Sequence
from pathlib import Path
from textwrap import fill, indent

from loaderbench.profile.fixes.plan import Fixes, Plan

FIX_FILE = "fix.py"
_HERE = Path(__file__).parent
_MODULES = ("plan", "../../cgroups", "store", "snapshot", "transforms", "samples", "decoding", "workers", "mender")
_HEAD = '''"""Speeds up the training DataLoader of one script, as measured by `profile --try`.

Put this file beside the script, and add one line after the script's other imports:

    import fix

The plan is at the end of this file. A loader over any other dataset is left as it is, with a message.
"""
'''
_TAIL = """

def _say_if_unused(mender: Mender, pid: int) -> None:
    if mender.differences and not mender.is_applied and os.getpid() == pid:
        say(f"It was not used: the dataset differs from the profiled one in its {' and '.join(mender.differences)}.")


atexit.register(_say_if_unused, Mender(PLAN).install(), os.getpid())
"""


def fix_source(plans: Sequence[tuple[str, Plan]]) -> str:
    """The file for the first of these plans, each of which has a description. The others follow it as comments."""
    imports: dict[str, set[str]] = {"atexit": {""}}  # the names from each module, where "" is the module itself
    sections = []
    for name in _MODULES:
        source = (_HERE / f"{name}.py").read_text(encoding="utf-8")
        tree, lines = ast.parse(source), source.splitlines(keepends=True)
        head = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in head:
            if isinstance(node, ast.Import):
                imports.setdefault(ast.unparse(node).removeprefix("import "), set()).add("")
            elif node.module and not node.module.startswith("loaderbench"):
                imports.setdefault(node.module, set()).update(alias.name for alias in node.names)
        body = "".join(lines[head[-1].end_lineno :]).strip()
        sections.append(f"\n\n{'#' * 120}\n{_comment(ast.get_docstring(tree) or '')}\n\n{body}\n")
    plain = [f"import {module}\n" for module, names in sorted(imports.items()) if "" in names]
    named = [
        f"from {each} import {', '.join(sorted(it - {''}))}\n" for each, it in sorted(imports.items()) if it - {""}
    ]
    (description, plan), *others = plans
    chosen = f"\n\n{'#' * 120}\n{_comment(description)}\n\n{_assignment(plan)}"
    chosen += "".join(f"\n{_comment(f'Or: {text}')}\n{indent(_assignment(other), '# ')}" for text, other in others)
    return "".join([_HEAD, "\n", *plain, *named, *sections, chosen, _TAIL])


def _assignment(plan: Plan) -> str:
    fixes = ", ".join(f"{name}={value!r}" for name, value in vars(plan.fixes).items() if value != getattr(Fixes, name))
    values = {name: pprint.pformat(value, width=200) for name, value in vars(plan).items()} | {
        "fixes": f"Fixes({fixes})"
    }
    return "PLAN = Plan(\n" + "".join(f"    {name}={value},\n" for name, value in values.items()) + ")\n"


def _comment(text: str) -> str:
    """It may quote the script's names. Wrapping turns every line break in them into a space."""
    return fill(ascii(text)[1:-1] if not text.isprintable() else text, 120, initial_indent="# ", subsequent_indent="# ")
