"""The shape of the project: imports run one way, and each script holds its own loop."""

import ast
import graphlib
import os
import re
import shutil
import subprocess
import sys
import warnings

import pytest
import transformers
from harness import ROOT, SMOLVLM

# From the lowest. A module may import only from those before its own, and from its own folder.
ORDER = (
    "errors ranks progress files downloads options kernels transfers data importers tree model "
    "scores run modes cli api commands recipe common train recipes tools benchmarks"
)
FOLDERS = ("vltune", "recipes", "tools", "benchmarks")
SOURCES = [*ROOT.glob("*.py"), *(file for own in FOLDERS for file in (ROOT / own).rglob("*.py"))]


def name_of(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removeprefix("vltune.")


def imports(file):
    """The modules of ours that a file imports, wherever it does."""
    found = set()
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    ours = {name for name in found if re.match(r"vltune\.|common$|train_|benchmarks\.", name)}
    return {name.removeprefix("vltune.") for name in ours} & set(map(name_of, SOURCES))


def test_imports_run_one_way_and_have_no_cycle():
    def level(name):
        return ORDER.split().index(re.split("[._]", name)[0])

    graph = {name_of(file): imports(file) for file in SOURCES if file.stem != "__init__"}
    assert {"api", "common"} <= graph["train_smolvlm"]  # so imports are found at all
    graph["data.sources"].remove("importers.reader")  # on use, for a file that is not canonical
    assert [(a, b) for a in graph for b in graph[a] if level(b) > level(a)] == []
    assert [a for a in graph for b in graph[a] if a.startswith("train_") and "train_" in b] == []
    graphlib.TopologicalSorter(graph).prepare()  # which raises on a cycle


def test_each_script_and_recipe_holds_its_whole_step_and_nothing_else_takes_one():
    def calls(tree):
        return {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}

    trees = {name_of(file): ast.parse(file.read_text("utf-8")) for file in SOURCES}
    stepping = {name for name, tree in trees.items() if "optimizer.step" in calls(tree)}
    assert stepping == {file.stem for file in ROOT.glob("train_*")} | {
        "recipes.dpo",
        "recipes.grpo",
    }
    for name in stepping:
        functions = [own for own in trees[name].body if "optimizer.step" in calls(own)]
        assert functions
        for made in map(calls, functions):  # BLIP-2 has one for each stage
            assert {"torch.autocast", "ranks.all_reduce", "common.clip"} <= made
            assert any(call.endswith(".backward") for call in made)


def test_every_loop_shows_where_it_evaluates_saves_and_stops():
    steps = {"cache_features", "evaluate", "batches", "log", "save", "should_stop", "report"}
    for file in [*ROOT.glob("train_*.py"), *ROOT.glob("recipes/[!_]*.py")]:
        for function in ast.parse(file.read_text("utf-8")).body:
            calls = {ast.unparse(n.func) for n in ast.walk(function) if isinstance(n, ast.Call)}
            if "optimizer.step" in calls:
                assert {"api.read_data", "api.Run", *(f"run.{name}" for name in steps)} <= calls


def test_no_library_is_patched_with_a_mock():
    assert [file for file in SOURCES if "unittest" in file.read_text("utf-8")] == []


LIST_MODULES = """
import runpy, sys
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
from vltune.train_smolvlm import load
print(*(name for name in sys.modules if name.startswith("vltune.")), file=sys.stderr)
print(load("run")(sys.argv[sys.argv.index("--data") + 1].replace("captions.jsonl", "0.png")))
"""


def test_one_script_with_common_and_vltune_is_enough_and_loads_no_other_mode(captions, tmp_path):
    folder = tmp_path / "mine"
    shutil.copytree(ROOT / "vltune", folder / "vltune")
    for name in ("train_smolvlm.py", "common.py"):
        shutil.copy(ROOT / name, folder)

    flags = SMOLVLM.argv(*SMOLVLM.training("run", "--val-data", captions, data=captions))
    command = [sys.executable, "-c", LIST_MODULES, "train_smolvlm.py", *flags]
    environment = os.environ | {"PYTHONPATH": ""}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    loaded = [
        name for name in done.stderr.split() if re.match(r"vltune\.(importers|modes\.)", name)
    ]
    assert loaded == ["vltune.modes.evaluating"]


def test_with_nothing_installed_a_script_says_in_two_lines_what_to_do(tmp_path):
    for name in ("train_qwen3vl.py", "common.py"):
        shutil.copy(ROOT / name, tmp_path)
    bare = [sys.executable, "-S", "train_qwen3vl.py"]
    environment = os.environ | {"PYTHONPATH": ""}
    done = subprocess.run(bare, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.count("\n") == 2 and "pip install" in done.stderr


def test_nothing_that_a_run_calls_is_deprecated(script, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(transformers.logging, "set_verbosity_error", lambda: None)
    monkeypatch.setattr(transformers.logging.get_logger("transformers"), "propagate", True)
    flags = ("--val-data", script.samples, "--max-steps", 1, "--max-new-tokens", 2)
    with warnings.catch_warnings(record=True) as raised, caplog.at_level("WARNING", "transformers"):
        warnings.simplefilter("always")
        run = script.train(tmp_path / "run", *flags, "--grad-checkpointing")
        script.run("--mode", "export", "--init", run, "--out", tmp_path / "out")
    kinds = DeprecationWarning, FutureWarning
    messages = [str(own.message) for own in raised if issubclass(own.category, kinds)]
    messages += [text for text in caplog.messages if "deprecat" in text.lower()]
    assert [text for text in messages if "torch.jit" not in text] == []


def explanations_in_api():
    """Its docstrings and comments, and the names of what it defines with one of those."""
    source = (ROOT / "vltune/api.py").read_text("utf-8")
    texts = re.findall(r"^.*?(\w+)\W*(?::.*| = .*)?  # (.*)$", source, re.MULTILINE)
    texts = [" ".join(pair) for pair in texts] + re.findall(r"^ *# .*\n *\w+", source, re.MULTILINE)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            texts.append(f"{getattr(node, 'name', '')} {ast.get_docstring(node)}")
    return set(re.findall(r"\w+", " ".join(texts)))


@pytest.mark.parametrize("file", sorted(ROOT.glob("train_*.py")), ids=lambda file: file.stem)
def test_api_explains_all_that_a_script_uses_of_it(file):
    tree = ast.parse(file.read_text("utf-8"))
    objects = ("api", "run", "batch", "pack", "row", "picture", "tree", "data")
    used = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in objects
    }
    assert len(used) > 20 and used - explanations_in_api() == set()
