"""What is learned from the supports, what is forecast, and what a correction replaces."""

import csv

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import predict as script
from engine.labels.formats import read_split_directories
from models import Segmenter, pixel_head, vit
from models.matcher import Matcher
from models.segmenter import fitting
from models.segmenter.tiles import select_support_crops
from tests.helpers import (
    COLORS,
    ROOT,
    compute_iou,
    load_or_skip,
    make_synthetic_sample,
    make_synthetic_supports,
    raise_on_call,
    write_files,
)

SAME_SCENE = fitting.MIN_SAME_SCENE_CORRELATION


def make_scratch_samples(seed, lines=3):
    """A scene with gray lines two pixels wide, far thinner than a patch."""
    rng = np.random.default_rng(seed)
    image, mask = make_synthetic_sample(seed, rng, (112, 84))[0], Image.new("L", (112, 84))
    for ends in rng.integers(0, [112, 84, 112, 84], (lines, 4)).tolist():
        ImageDraw.Draw(image).line(ends, (128, 128, 128), 2), ImageDraw.Draw(mask).line(ends, 1, 2)
    return image, np.array(mask)


def compute_pooled_iou(model, name):
    images, targets = zip(*map(make_scratch_samples, range(20, 25)))
    actual = np.stack(list(model.predict_many(images))) == model.classes.index(name)
    return 100 * compute_iou(actual, np.stack(targets), 1)


def test_head_finds_thin_lines_keeps_other_classes_and_is_saved(model, base_checkpoint, monkeypatch):
    monkeypatch.setattr(pixel_head, "STEP_COUNT", 400)
    monkeypatch.setattr(pixel_head, "SAMPLE_COUNT", 30_000)
    supports = [
        *zip(*map(make_scratch_samples, range(10)))
    ]  # each color is in two, as it would be in a fold and out of it
    quick = Segmenter.load(base_checkpoint, None, "cpu", "fp32")
    with pytest.warns(fitting.LowIoUWarning, match='"line" has a cross-validated IoU.*--quick'):
        quick.add_classes(*supports, ["line"], quick=True)
    forecast = model.add_classes(*supports, ["line"])["line"]
    score = compute_pooled_iou(model, "line")
    assert compute_pooled_iou(quick, "line") < 20 and forecast > 50
    assert score > 60  # it varies by seed: the head may fill a patch that lines nearly cover

    image, target = make_synthetic_sample(10, np.random.default_rng(10))
    actual = np.array(model.predict(image))
    assert np.mean(actual == model.classes.index("line")) < 0.01
    assert compute_iou(np.where(actual == model.classes.index("bus"), 6, 0), target, 6) > 0.7

    model.add_classes(*make_synthetic_supports(range(5), [1]), ["one"], quick=True)
    model.save("model.pt")
    loaded = Segmenter.load("model.pt", None, "cpu", "fp32")
    assert loaded.predict(image).tobytes() == model.predict(image).tobytes()
    assert compute_iou(np.array(loaded.predict(image)) == loaded.classes.index("one"), target == 1, 1) > 0.7


def test_seed_determines_head_and_preserves_global_rng(base_checkpoint):
    heads = []
    for seed in (0, 0, 1):
        model = Segmenter.load(base_checkpoint, None, "cpu", "fp32")
        before = torch.get_rng_state()
        with torch.inference_mode():
            model.add_classes(*zip(*map(make_scratch_samples, range(2))), ["line"], seed=seed, forecast=False)
        assert torch.equal(before, torch.get_rng_state())
        heads.append(model.added[0].head.first.weight)
    assert torch.equal(heads[0], heads[1]) and not torch.equal(heads[0], heads[2])


def test_support_crop_weights_sum_to_tile_count():
    mask = np.zeros((1000, 1000), np.uint8)
    mask[500:510, 30:40] = 1
    crops = select_support_crops(mask, 1, 250)
    assert sum(weight for _, weight in crops) == pytest.approx(25)
    assert [weight for box, weight in crops if mask[box.slices].any()] == [1]


def test_predict_prints_group_scale_and_low_iou_warning(base_checkpoint, capsys):
    files = {"classes.txt": "ground\nline"}
    for i, (image, mask) in enumerate(map(make_scratch_samples, range(2))):
        files |= {f"images/{i}.png": image, f"masks/{i}.png": Image.fromarray(np.flipud(mask))}
    script.main(["set/images", "--support", str(write_files(files)), "--ckpt", str(base_checkpoint), "--size", "84"])
    printed = capsys.readouterr().out
    assert (
        "Chosen for line: whole images at 84 px" in printed and 'Warning: "line" has a cross-validated IoU' in printed
    )


@pytest.mark.filterwarnings("ignore::models.segmenter.fitting.LowIoUWarning")
@pytest.mark.parametrize(("enc", "precision"), [("swin-t", "fp32"), ("dinov2", "bf16")])
def test_head_fits_on_pyramid_encoder_and_in_bf16(tiny_models, enc, precision):
    model = Segmenter(enc, "linear", ["ground", "old"], 96, device="cpu", precision=precision)
    model.matcher = Matcher(sum(model.encoder.channels[-2:]), 1)
    images, targets = zip(
        *(make_synthetic_sample(0, np.random.default_rng(0), size) for size in [(112, 84), (40, 90), (400, 20)])
    )
    with pytest.warns(UserWarning, match="no mask shows unseen"):
        model.add_classes(images, [target == 1 for target in targets], ["one", "unseen"])
    actual = np.array(model.predict(images[0]))
    assert model.added[0].head and compute_iou(actual == 2, targets[0] == 1, 1) > 0.5 and actual.max() == 2


def test_head_fits_thin_lines_from_one_image(model):
    image, mask = make_scratch_samples(0, lines=5)
    assert model.add_classes([image], [mask], ["line"]) == {"line": None}
    assert compute_iou(np.array(model.predict(image)) == model.classes.index("line"), mask, 1) > 0.6


def make_scribbles(mask):
    painted = np.full_like(mask, 255)
    painted[mask.shape[0] // 2] = mask[mask.shape[0] // 2]
    return painted


def test_scribbles_fit_without_tiles_or_cross_validation(model):
    pairs = [make_synthetic_sample(i, np.random.default_rng(i), (448, 336)) for i in (0, 5, 10)]
    images, targets = [image for image, _ in pairs], [np.uint8(mask == 1) for _, mask in pairs]
    assert model.add_classes(images[:2], list(map(make_scribbles, targets[:2])), ["one"]) == {"one": None}
    assert model.added[0].tile is None
    assert compute_iou(np.array(model.predict(images[2])) == model.classes.index("one"), targets[2], 1) > 0.8
    with pytest.raises(ValueError, match="scribbles on the background"):
        model.add_classes(images[:1], [np.where(make_scribbles(targets[0]) == 1, 1, 255)], ["one"])


@pytest.mark.parametrize("quick", [False, True])
def test_supports_without_background_predict_no_background(model, quick):
    model.drop_base_classes()
    [image], [mask] = make_synthetic_supports([0], [1, 6])
    model.add_classes([image], [np.where(mask == 0, 255, mask)], ["one", "six"], quick=quick)
    assert set(np.unique(model.predict(image))) == {1, 2}


@pytest.mark.parametrize("quick", [False, True])
def test_small_objects_get_tiles_from_any_number_of_images(model, quick):
    mask = np.zeros((600, 800), np.uint8)
    mask[300:340, 200:240] = 1  # 0.4 of a patch
    images = [Image.fromarray(COLORS[own]) for own in (mask, np.fliplr(mask))]
    model.add_classes(images, [mask, np.fliplr(mask)], ["speck"], quick=quick, forecast=False)
    assert model.added[0].tile == 256


def test_refit_on_same_images_reuses_cached_features(model, monkeypatch):
    model.drop_base_classes()
    images, targets = make_synthetic_supports([0, 5, 10], [1])
    model.add_classes(images, targets, ["one"])
    calls = raise_on_call(monkeypatch, vit.ViT, "forward_intermediates", None)
    model.add_classes(images, make_synthetic_supports([0, 5, 10], [6, 7])[1], ["one", "two"])
    cached = model.predict(images[0])
    assert not calls and compute_iou(cached, make_synthetic_supports([0], [6])[1][0], 1) > 0.8
    model.encodings.keep_only([])
    assert np.array_equal(cached, model.predict(images[0])) and len(calls) == 1


def test_cross_validation_never_fits_to_scored_labels(model):
    """Its labels are the opposite of the other images', so only a leak could find them."""
    images, masks = zip(*map(make_scratch_samples, range(3)))
    with pytest.warns(fitting.LowIoUWarning):
        assert model.add_classes(images[:2], [masks[0], 1 - masks[1]], ["line"])["line"] < 5


def test_copies_and_frames_share_a_fold_and_predictions_are_not_scored(model, monkeypatch):
    monkeypatch.setattr(fitting, "MIN_SAME_SCENE_CORRELATION", SAME_SCENE)
    fruits = [Image.open(ROOT / f"examples/labelled/{i}.jpg") for i in range(3)]
    frames = [fruits[0].resize((200, 150)), fruits[1].crop((30, 20, 800, 600)), fruits[1].crop((0, 0, 770, 580))]
    assert fitting.assign_scenes([fitting.compute_edge_thumbnail(image) for image in fruits + frames]) == [
        3,
        5,
        2,
        3,
        5,
        5,
    ]
    image, mask = make_scratch_samples(0)
    assert model.add_classes([image, image.point(lambda x: x - 5)], [mask, mask], ["line"]) == {"line": None}
    assert model.add_classes(fruits[:2], [np.eye(600, 800, dtype=bool)] * 2, ["line"], 800, unchecked=[1]) == {
        "line": None
    }


def test_assign_folds_separates_scenes_and_spreads_classes():
    folds = fitting.assign_folds([*range(20), 0], np.eye(10, dtype=bool)[np.arange(21) % 10])
    assert folds[:10] == list(range(10)) and all(folds[i] != folds[i + 10] for i in range(10)) and folds[20] == 0


def test_out_of_distribution_image_uses_matcher_alone(model):
    images, targets = make_synthetic_supports([0, 5], [1])
    model.add_classes(images, targets, ["one"])
    model.added[0].head.rest[-1].bias.data[1] = 100  # it now finds the class everywhere
    white = Image.new("RGB", (112, 84), "white")
    shares = [np.mean(np.array(model.predict(image)) == model.classes.index("one")) for image in (images[0], white)]
    assert shares[0] == 1 and shares[1] < 0.1


@pytest.mark.parametrize("flags", [[], ["--quick"]])
def test_blank_image_has_highest_review_priority(base_checkpoint, custom_dataset, flags):
    Image.new("RGB", (112, 84), "white").save(custom_dataset / "val/images/blank.png")
    out = script.main(
        [f"{custom_dataset}/val/images", "--support", f"{custom_dataset}/train", "--ckpt", str(base_checkpoint), *flags]
    )
    first, *others = csv.DictReader((out / "review.csv").read_text("utf-8-sig").splitlines())
    assert (first["photo"], first["unlike_supports"]) == ("blank.png", "yes")
    assert {row["unlike_supports"] for row in others} == {"no"}


def lower_contrast(images):
    return [image.point(lambda x: 200 + x // 5) for image in images]


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("tile", [None, 80])
def test_refit_replaces_same_domain_group_and_keeps_others(model, quick, tile):
    model.drop_base_classes()
    images, targets = make_synthetic_supports([0, 10, 20], [1])
    mistaken = [np.uint8((mask == 1) | (mask == 2)) for mask in make_synthetic_supports([0, 10], [1, 6])[1]]
    model.add_classes(images[:2] + lower_contrast(images[:2]), mistaken * 2, ["one"], quick=quick, forecast=False)
    before = model.predict(*lower_contrast(images[2:]))
    assert compute_iou(model.predict(images[2]), targets[2], 1) < 0.6
    for _ in range(3):
        model.add_classes(images[:2], targets[:2], ["one"], tile, quick, forecast=False)
    assert len(model.added) == 2 and compute_iou(model.predict(images[2]), targets[2], 1) > 0.75
    assert np.array(before).any() and np.mean(np.equal(before, model.predict(*lower_contrast(images[2:])))) > 0.999


def test_examples_score_with_real_weights(monkeypatch):
    monkeypatch.undo()  # the whole training
    model = load_or_skip(lambda: Segmenter.load("dinov2-s"))
    _, classes, (supports, queries), _ = read_split_directories([ROOT / "examples/labelled", ROOT / "examples/checked"])
    model.drop_base_classes()
    for shots, floor in ((1, 0.8), (3, 0.88)):
        model.add_classes(
            [x.load_image() for x in supports[:shots]], [x.load_labels() for x in supports[:shots]], classes[1:]
        )
        actual, target = (
            np.stack(maps) for maps in zip(*((model.predict(x.load_image()), x.load_labels()) for x in queries))
        )
        assert np.mean([compute_iou(actual, target, label) for label in (1, 2, 3)]) > floor
