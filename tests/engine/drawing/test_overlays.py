import math
from itertools import combinations

import numpy as np
import pytest
from PIL import Image

from engine.drawing import draw_overlay
from engine.photos.colors import MIN_DISTANCE, PALETTE, assign_class_colors
from engine.photos.scoring import classify_errors
from models import Segmenter

CLASSES = [f"class {i}" for i in range(151)]


@pytest.mark.parametrize("seed", range(20))
def test_present_classes_get_distinct_colors(seed):
    labels = np.random.default_rng(seed).choice(151, len(PALETTE), replace=False).tolist()
    colors = assign_class_colors(labels, CLASSES)
    assert min(math.dist(*pair) for pair in combinations(colors.values(), 2)) >= MIN_DISTANCE


def test_class_color_is_stable_and_label_map_takes_precedence():
    assert assign_class_colors([150], CLASSES, ["class 150"]) == {150: PALETTE[0]}
    assert assign_class_colors([2], CLASSES)[2] == assign_class_colors([1, 2, 3], CLASSES)[2]
    colors = assign_class_colors([1, 2], CLASSES, fixed_colors={"Class 2": (250, 35, 35)})
    assert colors[2] == (250, 35, 35) and math.dist(*colors.values()) > 200


def test_draw_overlay_changes_only_object_pixels():
    labels = np.zeros((20, 20), np.uint8)
    labels[5:15, 5:15] = 1
    row = np.array(draw_overlay(Image.new("RGB", (20, 20), (100, 100, 100)), labels, {1: (200, 0, 0)}))[10, :, 0]
    assert row.tolist() == [100] * 5 + [200] + [125] * 8 + [200] + [100] * 5


def test_label_map_colors_persist_in_saved_model(run_predict, custom_dataset):
    lines = [f"{name}:{30 * i},200,7::" for i, name in enumerate("abcdefg", 1)]
    (custom_dataset / "labelmap.txt").write_text("\n".join(["ground:0,0,0::", *lines]))
    saved = run_predict(f"{custom_dataset}/val/images/0.png --support {custom_dataset}/train --only-new") / "model.pt"
    assert Segmenter.load(saved).colors["b"] == (60, 200, 7)
    overlay = np.array(
        Image.open(run_predict(f"{custom_dataset}/val/images/1.png --ckpt {saved}") / "overlays/1.jpg"), int
    )
    assert (np.abs(overlay - (60, 200, 7)).max(2) < 15).sum() > 100  # its swatch


def test_classify_errors_matches_hand_computed_values():
    target, actual = np.uint8([[0, 1, 1, 0, 2, 255]]), np.uint8([[0, 1, 0, 2, 1, 1]])
    assert classify_errors(target, actual, 0).tolist() == [[0, 0, 1, 2, 3, 0]]
