"""The builder of the benchmark's domains, on a hand-made source."""

import json
import sys

import numpy as np
from PIL import Image

from bench import build_domains


def test_builder_converts_masks_and_writes_every_kind_of_support(tmp_path, monkeypatch):
    source = tmp_path / "sources" / "blood_cells" / "Dataset 2"
    source.mkdir(parents=True)
    labels = {name: np.zeros((120, 120), np.uint8) for name in "abc"}
    labels["a"][20:100, 20:100] = labels["b"][20:100, 20:100] = 1
    labels["b"][40:80, 40:80] = 2
    for name, values in labels.items():
        Image.new("RGB", (120, 120)).save(source / f"{name}.bmp")
        Image.fromarray(np.array([0, 128, 255], np.uint8)[values]).save(source / f"{name}.png")
    draws = {"blood_cells": {"classes": "background cytoplasm nucleus", "splits": {"support-0": "a b", "query": "c"}}}
    (tmp_path / "draws.json").write_text(json.dumps(draws))
    monkeypatch.setattr(build_domains, "DRAWS", tmp_path / "draws.json")
    monkeypatch.setattr(sys, "argv", ["build_domains", str(tmp_path / "sources"), str(tmp_path / "data")])

    build_domains.main()

    root = tmp_path / "data" / "domains" / "blood_cells"
    assert np.array_equal(Image.open(root / "support-0/masks/b.png"), labels["b"])
    assert [path.name for path in root.glob("one-0/images/*")] == ["b.jpg"]
    assert [path.name for path in root.glob("query/images/*")] == ["c.jpg"]
    scribbles = np.array(Image.open(root / "strokes-0/masks/b.png"))
    is_painted = scribbles != 255
    assert set(np.unique(scribbles)) == {0, 1, 2, 255}
    assert np.array_equal(scribbles[is_painted], labels["b"][is_painted])
