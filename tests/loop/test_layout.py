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
from harness import ROOT

# From the lowest. A module may import only from those before its own, and from its own folder.
ORDER = (
    "errors ranks progress files downloads options kernels transfers data tree model scores "
    "run modes cli api recipe common train recipes tools benchmarks"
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


# What a script imports besides the door, `ranks` and `common`.
SUBJECTS = {
    "train_smolvlm": "",
    "train_qwen3vl": "boxes video chatml processors recurrence varlen",
    "train_qwen2vl": "boxes processors continual varlen",
    "train_internvl": "boxes any_model pretrained vocabulary processors exporting files migrate",
    "train_blip2": "any_model pretrained vocabulary processors exporting files "
    "feature_cache scoring answers",
    "train_visualglm": "vocabulary",
    "train_xcomposer": "any_model pretrained vocabulary files attention",
    "recipes.dpo": "recipe_loader boxes",
    "recipes.grpo": "recipe_loader scoring",
}


def test_a_script_imports_the_door_and_only_its_own_subjects():
    found = {}
    for file in [*ROOT.glob("train_*.py"), *ROOT.glob("recipes/[!_]*.py")]:
        modules = {name.rpartition(".")[2] for name in imports(file)}
        assert {"api", "ranks", "common"} <= modules
        found[name_of(file)] = modules - {"api", "ranks", "common"}
    assert found == {name: set(own.split()) for name, own in SUBJECTS.items()}


def loops_in(name):
    source = (ROOT / f"{name.replace('.', '/')}.py").read_text("utf-8")
    functions = [own for own in ast.parse(source).body if isinstance(own, ast.FunctionDef)]
    texts = [ast.get_source_segment(source, function) for function in functions]
    return [text for text in texts if "optimizer.step()" in text]


@pytest.mark.parametrize("name", SUBJECTS)
def test_each_loop_has_the_lines_that_all_share_in_their_order(name):
    """So a fix to one loop cannot miss another. These lines are where they may differ."""
    own = r"^def |load_model|betas|run\.batches|schedule\(|supervised|total|loss|pack|#|^\s*$"
    (first,) = loops_in("train_smolvlm")
    shared = [line for line in first.splitlines() if not re.search(own, line)]
    assert len(shared) > 15

    for loop in loops_in(name):
        lines = iter(loop.splitlines())
        assert [line for line in shared if line not in lines] == []


@pytest.mark.parametrize("name", ["train_qwen3vl", "train_qwen2vl"])
def test_the_plain_loops_are_the_same_text(name):
    assert loops_in(name) == loops_in("train_smolvlm")


@pytest.mark.parametrize("name", ["train_smolvlm.py", "train_qwen2vl.py", "train_qwen3vl.py"])
def test_the_model_is_written_out(name):
    assert not re.search(r"(import|from) transformers", (ROOT / name).read_text("utf-8"))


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
