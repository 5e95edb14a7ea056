from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from models import Segmenter
from models.segmenter.masks import build_palette_image
from tests.helpers import COLORS, compute_iou, make_synthetic_supports


def test_vit_is_refused_under_a_pyramid_decoder():
    with pytest.raises(ValueError, match="pyramid"):
        Segmenter("dinov2", "upernet", ["a", "b"])


@pytest.mark.parametrize("size", [(9, 9), (333, 500), (888, 648), (3000, 4)])
def test_saved_model_predicts_the_same_mask_at_the_images_size(tiny_models, size):
    model = Segmenter("dinov2", "mask", ["a", "b", "c"], 112)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (5, 5, 3), np.uint8)).resize(size)
    model.save("model.pt")
    mask = Segmenter.load("model.pt").predict(image)
    assert (mask.size, mask.mode) == (size, "P")
    assert mask.tobytes() == model.predict(image).tobytes()
    assert all(name.startswith("decoder.") for name in torch.load("model.pt", weights_only=True)["state"])


def test_added_classes_are_found_old_labels_stay_and_all_is_saved(model):
    images, targets = make_synthetic_supports(range(10, 20), [1, 2])
    before, old = [np.array(model.predict(image)) for image in images], len(model.classes)
    scores = model.add_classes(*make_synthetic_supports(range(10), [1, 2]), ["one", "two"], quick=True)
    assert min(scores.values()) > 70
    model.save("model.pt")
    after = [np.array(Segmenter.load("model.pt", None, "cpu", "fp32").predict(image)) for image in images]
    assert all(np.array_equal(labels, model.predict(image)) for labels, image in zip(after, images))
    before, after, target = (np.concatenate([x.ravel() for x in maps]) for maps in (before, after, targets))
    assert compute_iou(after, before, 1) > 0.7 and compute_iou(after, before, 2) > 0.7  # bus and car
    assert min(compute_iou(after - (old - 1), target, label) for label in (1, 2)) > 0.7


def test_classes_are_added_one_after_another(model):
    actual = []
    for color, name in ((1, "one"), (2, "two")):
        model.add_classes(*make_synthetic_supports([0, 1, 2], [color]), [name])
        model.save("model.pt")
        model = Segmenter.load("model.pt", None, "cpu", "fp32")
        actual.append(
            np.concatenate([np.ravel(model.predict(image)) for image in make_synthetic_supports(range(5, 10), [])[0]])
        )
    assert np.mean((actual[0] == actual[1]) | (actual[1] == model.classes.index("two"))) > 0.98
    model.drop_base_classes()
    assert model.classes == ["background", "one", "two"]
    for label, image, target in zip((1, 2), *make_synthetic_supports([5, 6], [1, 2])):
        assert compute_iou(model.predict(image), target, label) > 0.7


def test_new_class_overrides_base_class_and_known_name_refits(model):
    [image], [target] = make_synthetic_supports([10], [6])
    bus, count = model.classes.index("bus"), len(model.classes)
    assert compute_iou(np.array(model.predict(image)) == bus, target, 1) > 0.7
    model.add_classes(
        *make_synthetic_supports([0, 1, 2], [1]), ["Bus"]
    )  # now buses are color 1, and color 6 is shown not to be one
    assert len(model.classes) == count
    assert compute_iou(np.array(model.predict(image)) == bus, make_synthetic_supports([10], [1])[1][0], 1) > 0.7
    model.add_classes(*make_synthetic_supports([0, 1, 2], [7]), ["van"])
    [image], [target] = make_synthetic_supports([11], [7])
    assert compute_iou(np.array(model.predict(image)) == count, target, 1) > 0.7


def test_mask_with_no_object_is_a_negative_example(model):
    images, masks = make_synthetic_supports([0, 5], [1])
    lookalike = Image.fromarray(np.broadcast_to(COLORS[1] + np.uint8([60, 0, 0]), (84, 112, 3)))
    areas = []
    for extra in (0, 1):
        del model.added[:]
        model.add_classes(images + [lookalike] * extra, masks + [np.zeros((84, 112), int)] * extra, ["one"])
        areas.append(np.mean(np.array(model.predict(lookalike)) == model.classes.index("one")))
    assert areas[0] > 0.9 and areas[1] == 0


@pytest.mark.parametrize("mode", ["1", "L", "RGB"])
def test_add_classes_accepts_binary_masks(model, mode):
    [image], [target] = make_synthetic_supports([0], [1])
    assert model.add_classes([image], [Image.fromarray(target == 1).convert(mode)], ["one"]) == {"one": None}
    assert compute_iou(np.array(model.predict(image)) == model.classes.index("one"), target, 1) > 0.8


def test_invalid_supports_are_refused_without_side_effects(model):
    [image], [mask] = make_synthetic_supports([0], [1])
    for masks, names, message in (
        ([mask * 0], ["a"], "no mask shows an object"),
        ([mask + 1], ["a"], "must hold 0 for background"),
        ([mask[1:]], ["a"], "has the size"),
        ([mask, mask], ["a"], "there are 2 masks"),
        ([mask], ["a", "A"], '"A" is'),
        ([mask], ["background", "a"], '"background" is'),
        ([mask], "cat", "a list"),
    ):
        with pytest.raises(ValueError, match=message):
            model.add_classes([image], masks, names)
    assert (list(model.added), model.classes) == ([], model.base_classes)
    with pytest.warns(UserWarning, match="no mask shows b"):
        model.add_classes([image], [mask], ["a", "b"])
    with pytest.raises(ValueError, match="no matcher"):
        Segmenter("dinov2", "linear", ["a", "b"]).add_classes([image], [mask], ["c"])


def test_image_may_be_a_path_an_array_or_an_image(model):
    [image], _ = make_synthetic_supports([0], [])
    image.save("a.png")
    expected = model.predict(image).tobytes()
    assert [model.predict(x).tobytes() for x in ("a.png", Path("a.png"), np.array(image))] == [expected] * 3
    for wrong in (
        np.zeros((3, 9, 9), np.uint8),
        np.array(image.convert("RGBA")),
        np.zeros((9, 9, 3)),
        torch.zeros(9, 9, 3),
    ):
        with pytest.raises(ValueError, match="uint8"):
            model.predict(wrong)
    with pytest.raises(FileNotFoundError, match=r"b\.png is missing"):
        model.predict("b.png")


def test_drop_base_classes_keeps_support_label_values(model):
    model.add_classes(*make_synthetic_supports(range(10), [1, 2, 3]), ["one", "Car", "bus"])
    model.save("model.pt")
    model = Segmenter.load("model.pt", None, "cpu", "fp32")
    model.drop_base_classes()
    assert model.classes == ["background", "one", "car", "bus"]
    for label, image, target in zip((1, 2, 3), *make_synthetic_supports([10, 11, 12], [1, 2, 3])):
        assert compute_iou(model.predict(image), target, label) > 0.7


def test_add_classes_refuses_conflicting_palettes(model):
    images, targets = make_synthetic_supports([0, 1], [1, 2])
    with pytest.raises(ValueError, match="palettes of"):
        model.add_classes(images, [build_palette_image(x % 255).convert("RGB").quantize() for x in targets], ["a", "b"])
