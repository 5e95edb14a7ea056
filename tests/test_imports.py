"""Imports point one way, and the papers' wing stands without the other."""

import ast
import functools
import graphlib
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

FILES = [*ROOT.glob("*.py"), *ROOT.glob("engine/**/*.py"), *ROOT.glob("models/**/*.py")]
MODULES = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in FILES}


def iterate_imports(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            for alias in node.names:
                candidates = (f"{source}.{alias.name}", source, f"{source}.__init__")
                yield next((name for name in candidates if name in MODULES), source)


GRAPH = {module: set(iterate_imports(module)) & MODULES.keys() for module in MODULES}


@functools.cache
def find_reachable(module):
    return {module}.union(*map(find_reachable, GRAPH[module]))


def test_imports_are_acyclic_and_models_import_only_models():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(MODULES)
    assert all(name.startswith("models.") for name in find_reachable("models.__init__"))


def test_one_module_imports_scikit_image_and_scipy():
    """Threads that import their subpackages at the same time can fail."""
    importers = {
        module for module in MODULES for name in iterate_imports(module) if name.startswith(("skimage", "scipy"))
    }
    assert importers == {"engine.photos.skimage_functions"}


@pytest.mark.parametrize("script", ["train_base", "gfss", "table", "ssformer_train"])
def test_paper_scripts_do_not_import_user_image_code(script):
    names = find_reachable(script)
    assert "models.vit" in names and not [
        name for name in names if name.startswith(("engine.photos", "engine.labeling"))
    ]


# Runs a script with tiny encoders, and prints the line count of each of our files that it has loaded by the end.
RUN_AND_LIST_MODULES = """
import importlib, json, pathlib, sys
sys.path.insert(0, "clone")
from models import swin, vit
vit.SIZES["dinov2"] = vit.Size("tiny", 64, 1, grid=5)
swin.SIZES["swin-t"] = swin.Size("tiny-swin", 32, (2, 1, 2, 1))
script = importlib.import_module(sys.argv[1])
if "engine.train.matcher" in sys.modules:
    vars(sys.modules["engine.train.matcher"]).update(ROUND_COUNT=2, SETS_PER_ROUND=3, STEP_COUNT=30)
script.main(sys.argv[2:])
paths = {pathlib.Path(vars(module).get("__file__") or "/").resolve() for module in list(sys.modules.values())}
ours = [path for path in paths if path.is_relative_to(pathlib.Path("clone").resolve())]
print(json.dumps({str(path): len(path.read_text("utf-8").splitlines()) for path in ours}))
"""


def test_paper_scripts_run_without_user_image_code_and_load_few_lines(tiny_models, voc):
    for directory in ("engine", "models"):
        ignore = shutil.ignore_patterns("photos", "labeling", "labels", "*.pt", "__pycache__")
        shutil.copytree(ROOT / directory, Path("clone", directory), ignore=ignore)
    for script in ROOT.glob("*.py"):
        shutil.copy(script, "clone")
    for command in (
        "train_base --enc dinov2 --dec mask --size 56 --epochs 1",
        "gfss --shots 1 --runs 1 --steps 1",
        "ssformer_train --data voc --enc swin-t --size 64 --steps 1",
    ):
        arguments = [sys.executable, "-c", RUN_AND_LIST_MODULES, *command.split(), "--device=cpu"]
        line_counts = json.loads(subprocess.check_output(arguments).splitlines()[-1])
        print(command, len(line_counts), sum(line_counts.values()))
        assert 20 < len(line_counts) <= 40 and sum(line_counts.values()) <= 5500, line_counts
        assert not [path for path in line_counts if Path(path).stem in ("model", "class_groups", "tiles", "pixel_head")]
