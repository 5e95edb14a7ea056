"""The manual's labelling loop, as it is written, but with a tiny model."""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from engine.files import read_json
from models.segmenter import checkpoint
from tests.helpers import ROOT, read_mask_files

PAGE = (ROOT / "docs/loop.md").read_text("utf-8")
SHORTER = {"ssformer_train.py": ["--steps=2", "--size=64"]}


def test_commands_run_in_order(base_checkpoint, short_graph, monkeypatch):
    monkeypatch.setitem(checkpoint.SHIPPED_MODELS, "dinov2-s", base_checkpoint)
    monkeypatch.setattr(
        "models.segmenter.fitting.choose_small_object_tile", lambda *_: None
    )  # its patches are 50 px here
    shutil.copytree(ROOT / "examples", "examples")
    for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines():
        program, script, *flags = shlex.split(line)
        if program == "cp":
            shutil.copytree(*flags)
        else:
            precision = [] if script == "export.py" else ["--device=cpu", "--precision=fp32"]
            importlib.import_module(Path(script).stem).main([*flags, *SHORTER.get(script, []), *precision])
    [code] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(code, variables := {})
    assert variables["classes"] == ["background", "date", "fig", "hazelnut"]
    assert np.mean(variables["labels"][0] == Image.open("out/2/masks/3.png")) >= 0.995
    assert read_json(Path("out/scores/results.json"))["photos"] == 2
    assert read_json(Path("out/small/run/results.json"))["iou"].keys() == set(variables["classes"])
    assert read_mask_files(Path("out/3")).keys() == read_mask_files(Path("out/1")).keys()
