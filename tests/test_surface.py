"""What programs may rely on, and which way imports run."""

import ast
import functools
import inspect
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path
from pkgutil import resolve_name

import lit_rl

RECORD = Path(__file__).with_name("surface.txt")
REFERENCE = Path(__file__).parents[1] / "docs" / "reference.md"
# Users do not call these, but saved configs of the recipes name them.
IN_CONFIGS = [
    "GuessNumber",
    "calculator",
    "exact_answer",
    "guess_policy",
    "guess_tokenizer",
    "right_count",
    "walk_policy",
    "walk_tokenizer",
]


def documented():
    """The path of each entry of the API reference, and of each method that it shows."""
    text = REFERENCE.read_text(encoding="utf-8")
    for path, methods in re.findall(r"::: (\S+)(?:\n +options: \{members: \[(.*)\])?", text):
        yield path
        yield from (f"{path}.{method}" for method in re.findall(r"\w+", methods))


def signature(function):
    whole = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in whole.parameters.values()]
    return str(whole.replace(parameters=parameters, return_annotation=whole.empty))


def surface():
    for path in documented():
        value = resolve_name(path)
        inherits_arguments = isinstance(value, type) and "__init__" not in vars(value)
        yield path if inherits_arguments else path + signature(value)


def test_public_names_and_signatures_are_those_on_record():
    """A line may gain optional arguments. Whatever else changes breaks someone's program."""
    assert list(surface()) == RECORD.read_text(encoding="utf-8").splitlines()


def test_the_reference_has_each_exported_name_once():
    listed = [resolve_name(path) for path in documented()]
    assert len(set(listed)) == len(listed)
    packages = [resolve_name(f"lit_rl{x}") for x in ("", ".callbacks", ".datamodules", ".objectives", ".rewards")]
    missing = {name for package in packages for name in package.__all__ if getattr(package, name) not in listed}
    assert missing == set(IN_CONFIGS)


LAYERS = [
    {"__main__"},
    {"cli", "check"},
    {"comparison", "loading", "callbacks", "datamodules"},
    {"algorithms"},
    {"engines"},
    {"training"},
    {"rollouts"},
    {"rewards", "sampling", "objectives"},
    {"runs"},
    {"models"},
    {"types", "terminal", "recipes", "user_code"},
    {"text"},
    {"internals", "misnamed", "trunk"},
    {"errors", "lazy"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
ROOT = Path(lit_rl.__file__).parent
FILES = {
    ".".join(("lit_rl", *file.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__"): file
    for file in [*ROOT.glob("[a-z]*.py"), *(f for part in DEPTH for f in (ROOT / part).rglob("*.py"))]
}


@functools.cache
def imports(name):
    """The modules that a file imports anywhere, and for a name from a package, that package."""
    found = set()
    for node in ast.walk(ast.parse(FILES[name].read_bytes())):
        if isinstance(node, ast.ImportFrom):
            found |= {path if (path := f"{node.module}.{x.name}") in FILES else node.module for x in node.names}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return found


def test_imports_run_one_way():
    for name in FILES:
        part = name.split(".")[1]
        for other in imports(name):
            if other in FILES and other.split(".")[1] != part:
                assert DEPTH[other.split(".")[1]] > DEPTH[part], f"{name} imports {other}"
            assert part not in ("objectives", "rollouts") or not other.startswith("lightning")
            assert part != "objectives" or not other.startswith("transformers")


def test_no_files_import_each_other_in_a_circle():
    order = list(TopologicalSorter({name: imports(name) & FILES.keys() for name in FILES}).static_order())
    assert order.index("lit_rl.models.policy") < order.index("lit_rl.rollouts.collector")


PLAIN_STEP = """
import sys
from tests import tiny
tiny.fit(tiny.module("GRPO"))
words = "engine", "judges", "agents", "rollouts.player", "rollouts.environments", "rollouts.calls"
words += "pictures", "images", "placing", "processing", "vision", "sight", "encoding", "forgetting", "classifiers"
print([name for name in sys.modules if name.startswith("lit_rl") and any(word in name for word in words)])
"""


def test_a_plain_step_loads_no_code_for_servers_episodes_or_images():
    done = subprocess.run([sys.executable, "-c", PLAIN_STEP], cwd=ROOT.parent, capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n", encoding="utf-8")
