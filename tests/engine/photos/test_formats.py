import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

from engine.files import read_json
from engine.labels.formats import read_split_directories
from engine.photos import formats
from engine.photos.objects import find_objects
from models.segmenter.masks import build_palette_image, read_mask
from tests.helpers import make_synthetic_sample, read_area_rows, read_class_names, write_files


def make_blobs(seed, shape=(150, 200), blur=6):
    noise = np.random.default_rng(seed).normal(size=(*shape, 3))
    return (cv2.GaussianBlur(noise, (0, 0), blur) if blur else noise).argmax(2).astype(np.uint8)


def trace_mask(labels):
    return formats.trace_polygons(labels, find_objects(labels, {}, 0), 0)


def annotate_mask(labels, background):
    return formats.build_coco_annotations(find_objects(labels, {}, background), labels.shape, background)


def rasterize_polygons(polygons, shape):
    """As labelme draws them."""
    mask = Image.new("L", shape[::-1])
    for _, label, points in polygons:
        ImageDraw.Draw(mask).polygon([tuple(point) for point in points], label or 0, outline=label or 0)
    return np.array(mask)


def test_polygons_preserve_holes_and_nested_objects():
    labels = np.zeros((400, 600), np.uint8)
    for radius, label in ((180, 1), (120, 0), (80, 2), (40, 1), (15, 0)):
        cv2.circle(labels, (300, 200), radius, label, -1)
    polygons = trace_mask(labels)
    assert [polygon.label for polygon in polygons] == [1, None, 2, None, 1, None]
    assert max(len(polygon.points) for polygon in polygons) <= 40
    assert np.mean(rasterize_polygons(polygons, labels.shape) == labels) > 0.99


@pytest.mark.parametrize("seed", range(5))
def test_polygons_round_trip_random_masks(seed):
    labels = make_blobs(seed)
    assert np.mean(rasterize_polygons(trace_mask(labels), labels.shape) == labels) > 0.97


def test_thin_line_is_still_a_polygon():
    labels = np.zeros((20, 30), np.uint8)
    labels[5, 3:25] = 1
    polygons = trace_mask(labels)
    assert len(polygons[0].points) == 3 and np.array_equal(rasterize_polygons(polygons, labels.shape), labels)


@pytest.mark.parametrize(
    "labels", [make_blobs(0), make_blobs(1, (7, 9), 0), np.ones((4, 5), np.uint8), np.eye(3, dtype="u1")]
)
def test_encode_rle_matches_pycocotools(labels):
    total = np.zeros_like(labels)
    for annotation in annotate_mask(labels, 0):
        mask = coco_masks.decode(annotation["segmentation"])
        runs = coco_masks.encode(mask)
        assert annotation["segmentation"]["counts"] == runs["counts"].decode()
        assert (annotation["area"], annotation["bbox"]) == (coco_masks.area(runs), coco_masks.toBbox(runs).tolist())
        assert cv2.connectedComponents(np.ascontiguousarray(mask))[0] == 2
        total += mask * annotation["category_id"]
    assert np.array_equal(total, labels)


@pytest.fixture
def out(run_predict, custom_dataset):
    return run_predict(
        f"{custom_dataset}/val/images --support {custom_dataset}/train --only-new --format labelme,coco --out out"
    )


def test_labelme_and_coco_outputs_round_trip(out):
    expected = [read_mask(out / f"masks/{i}.png") for i in range(5)]
    oracle = COCO(out / "coco.json")
    for number, mask in enumerate(expected, 1):
        assert oracle.imgs[number]["file_name"] == f"{number - 1}.png"
        assert (out / oracle.dataset["info"]["image_folder"]).samefile("own/val/images")
        assert np.array_equal(sum(oracle.annToMask(x) * x["category_id"] for x in oracle.imgToAnns[number]), mask)
    assert (out / "labelme" / read_json(out / "labelme/0.json")["imagePath"]).samefile("own/val/images/0.png")
    Path("own/val/masks").rename("elsewhere")  # beside their images, the user's labels would outrank the predictions
    for place, agreement in (("coco.json", 1), ("labelme", 0.97), ("", 1)):
        _, classes, [samples], _ = read_split_directories([out / place])
        assert classes[1:] == read_class_names(out)[1:]
        assert [sample.image_path.name for sample in samples] == [f"{i}.png" for i in range(5)]
        assert min(np.mean(sample.load_labels() == mask) for sample, mask in zip(samples, expected)) >= agreement


def test_corrected_file_is_kept_and_usable_as_support(out, run_predict, custom_dataset, capsys):
    corrected = read_json(out / "labelme/2.json")
    corrected["shapes"][0]["label"] = "Brand new"
    (out / "labelme/2.json").write_text(json.dumps(corrected))
    run_predict(f"{custom_dataset}/val/images --ckpt out/model.pt --format labelme --out out")
    assert read_json(out / "labelme/2.json") == corrected and "labelme/2.json" in capsys.readouterr().out
    supports = f"--support {custom_dataset}/train --support {custom_dataset}/val --support out/labelme/2.json"
    again = run_predict(f"{custom_dataset}/val/images/2.png {supports} --only-new")
    assert "Support: 15 images" in capsys.readouterr().out
    assert read_class_names(again) == [*read_class_names(out), "Brand new"]


def test_formats_added_later_come_from_the_masks_with_their_corrections(run_predict, custom_dataset):
    out = run_predict(f"{custom_dataset}/val/images/0.png --out out")
    build_palette_image(np.full((84, 112), 3, np.uint8)).save(out / "masks/0.png")
    run_predict(f"{custom_dataset}/val/images/0.png --out out --format coco")
    assert [(x["category_id"], x["area"]) for x in read_json(out / "coco.json")["annotations"]] == [(3, 84 * 112)]


def test_labelme_embeds_each_tiff_page(run_predict):
    first, second = (make_synthetic_sample(i, np.random.default_rng(0))[0] for i in (0, 1))
    first.save("a.tif", save_all=True, append_images=[second])
    _, _, [samples], _ = read_split_directories([run_predict("a.tif --format labelme") / "labelme"])
    assert [sample.load_image().tobytes() for sample in samples] == [first.tobytes(), second.tobytes()]


def test_objects_are_counted_and_review_is_sorted_by_uncertainty(run_predict):
    image = make_synthetic_sample(0, np.random.default_rng(0))[0]
    twice = Image.fromarray(np.hstack([image, image]))
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (84, 112, 3), np.uint8))
    out = run_predict(f"{write_files({'a.png': image, 'b.png': noise, 'c.png': twice})}")
    assert list(read_area_rows(out)[0])[-1] == "objects"
    assert {row["photo"]: row["objects"] for row in read_area_rows(out) if row["class"] == "bus"}.items() >= {
        ("a.png", "1"),
        ("c.png", "2"),
    }
    review = list(csv.DictReader(Path(out, "review.csv").read_text("utf-8-sig").splitlines()))
    actual = [row for row in read_area_rows(out) if row["pixels"] != "0"]
    confidences = [np.mean([float(x["confidence"]) for x in actual if x["photo"] == y["photo"]]) for y in review]
    assert len(review) == 3 and confidences == sorted(confidences)
    assert [float(row["uncertainty"]) for row in review] == pytest.approx(np.subtract(1, confidences), abs=1e-3)


def test_pages_backslashes_and_unusual_class_names_round_trip(run_predict, custom_dataset):
    classes = ["ground", "Background", "big  cat", *"cdefg"]
    (custom_dataset / "classes.txt").write_text("\n".join(classes))
    first, second = (make_synthetic_sample(i, np.random.default_rng(0))[0] for i in (0, 1))
    first.save(write_files({"a\\b.png": first}) / "c.tif", save_all=True, append_images=[second])
    out = run_predict(f"set --support {custom_dataset}/train --only-new --format labelme,coco")
    for place in ("coco.json", "labelme", ""):
        _, actual, [samples], _ = read_split_directories([out / place])
        assert actual == classes and [sample.load_image().tobytes() for sample in samples] == [
            x.tobytes() for x in (first, first, second)
        ]
        assert all(
            np.mean(x.load_labels() == read_mask(y)) > 0.97 for x, y in zip(samples, sorted(out.glob("masks/*")))
        )


def test_corrected_mask_is_read_by_its_colors_and_refused_at_another_size(run_predict, custom_dataset):
    out = run_predict(f"{custom_dataset}/val/images/0.png --out out")
    labels = np.zeros((84, 112), np.uint8)
    labels[:10, :20] = 3
    build_palette_image(labels).convert("RGB").quantize(2).save(out / "masks/0.png")
    run_predict(f"{custom_dataset}/val/images/0.png --out out --format coco")
    assert [(x["category_id"], x["area"]) for x in read_json(out / "coco.json")["annotations"]] == [(3, 200)]
    assert np.array_equal(read_split_directories([out]).samples[0][0].load_labels(), labels)
    build_palette_image(labels[1:]).save(out / "masks/0.png")
    with pytest.raises(OSError, match=r"1 of 1 images.*\n.*0\.png is .*, expected its image's size"):
        run_predict(f"{custom_dataset}/val/images/0.png --out out --format labelme")


def test_without_a_background_no_category_has_the_id_0():
    assert [x["category_id"] for x in annotate_mask(np.uint8([[0, 1]]), 255)] == [1, 2]
