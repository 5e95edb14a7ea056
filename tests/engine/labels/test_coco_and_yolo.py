import io
import json
import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

import data
from engine.labels.formats import read_separate_directories, read_split_directories
from engine.labels.rasterize import rasterize_objects, read_segmentation
from tests.helpers import write_files

from .test_formats import LABELS, PHOTO, build_plain, read_directory

CAT, DOG = [5, 10, 35, 10, 35, 40, 5, 40], [45, 20, 75, 20, 75, 50, 45, 50]
TRACED = np.subtract([CAT, DOG], [0, 0, 1, 0, 1, 1, 0, 1])  # through the outermost pixels
CLASSES = ["background", "cat", "dog"]
CATEGORIES = [{"id": 3, "name": "cat"}, {"id": 7, "name": "dog"}]
YOLO_LINES = "".join(
    f"{i} {' '.join(f'{x:.6f}' for x in np.divide(polygon, [80, 60] * 4))}\n" for i, polygon in enumerate(TRACED)
)


def encode_compressed_rle(mask):
    runs = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    return runs | {"counts": runs["counts"].decode()}


def encode_plain_rle(mask):
    changes = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff([0, *changes, mask.size]).tolist()}


def build_coco(*objects, categories=CATEGORIES, files=("a.jpg",), **extra):
    annotations = [
        {"id": i, "image_id": 0, "category_id": category, "segmentation": outline, "iscrowd": crowd} | extra
        for i, (category, outline, crowd) in enumerate(objects)
    ]
    images = [{"id": i, "file_name": name, "width": 80, "height": 60} for i, name in enumerate(files)]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def convert_to_pairs(polygon):
    return np.reshape(polygon, (-1, 2)).tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_coco_file_is_parsed_once(monkeypatch, encoding):
    directory = write_files({"a.jpg": PHOTO, "x.json": build_coco((3, [CAT], 0), (7, [DOG], 0)).encode(encoding)})
    parsed = []
    loads = json.loads
    monkeypatch.setattr(json, "loads", lambda content: parsed.append(content) or loads(content))
    [[sample]] = read_split_directories([directory]).samples
    assert np.array_equal(sample.load_labels(), LABELS) and len(parsed) == 1


@pytest.mark.parametrize("density", [0, 1e-5, 0.01, 0.5, 1])
def test_decode_rle_counts_matches_pycocotools(density):
    mask = np.random.default_rng(0).random((400, 900)) < density
    assert np.array_equal(
        rasterize_objects([(read_segmentation(encode_compressed_rle(mask), (900, 400)), 1)], (900, 400)), mask
    )


@pytest.mark.parametrize("text", ["", "0P", "é", "0 0", "P" * 9 + "1"])
def test_invalid_rle_string_is_refused(text):
    with pytest.raises(ValueError, match="not COCO's"):
        read_segmentation({"size": [60, 80], "counts": text}, (80, 60))


def mark_as_label_studio(text):
    return json.dumps(json.loads(text) | {"info": {"contributor": "Label Studio"}})


BOTH = (3, [CAT], 0), (7, [DOG], 0)
HALVES = [[5, 10, 20, 10, 20, 40, 5, 40], [20, 10, 35, 10, 35, 40, 20, 40], [1, 1, 70, 50]]
ROBOFLOW = [{"id": 0, "name": "cat", "supercategory": "none"}, *(x | {"supercategory": "cat"} for x in CATEGORIES)]
BRUSHED = (3, encode_plain_rle(LABELS == 1), 1), (7, [DOG], 0)
SAME = {
    "polygons": {"a.jpg": PHOTO, "labels.json": build_coco(*BOTH)},
    "an object in parts": {"a.jpg": PHOTO, "labels.json": build_coco((3, HALVES, 0), BOTH[1])},
    "run lengths": {
        "a.jpg": PHOTO,
        "x.json": build_coco((3, encode_compressed_rle(LABELS == 1), 0), (7, encode_plain_rle(LABELS == 2), 0)),
    },
    "numbers as text": {"a.jpg": PHOTO, "x.json": build_coco((3, [list(map(str, CAT))], "0"), BOTH[1])},
    "ids as text": {"a.jpg": PHOTO, "x.json": build_coco(("3", [CAT], 0), (7.0, [DOG], 0), image_id="0")},
    "an unwrapped polygon": {"a.jpg": PHOTO, "x.json": build_coco((3, CAT, 0), BOTH[1])},
    "pairs": {"a.jpg": PHOTO, "x.json": build_coco((3, convert_to_pairs(CAT), 0), (7, [convert_to_pairs(DOG)], 0))},
    "run lengths in a list": {
        "a.jpg": PHOTO,
        "x.json": build_coco((3, [encode_compressed_rle(LABELS == 1)], 0), BOTH[1]),
    },
    "a crowd": {"a.jpg": PHOTO, "x.json": build_coco(*BRUSHED)},
    "Label Studio": {
        "images/a.jpg": PHOTO,
        "images/unopened.jpg": PHOTO,
        "result.json": mark_as_label_studio(build_coco(*BOTH, files=["a.jpg", "unopened.jpg"])),
    },
    "YOLO from Label Studio": {
        "images/a.jpg": PHOTO,
        "images/unopened.jpg": PHOTO,
        "labels/a.txt": YOLO_LINES,
        "labels/unopened.txt": "",
        "classes.txt": "cat\ndog",
        "notes.json": mark_as_label_studio("{}"),
    },
    "YOLO from CVAT": {
        "images/train/a.jpg": PHOTO,
        "images/train/unopened.jpg": PHOTO,
        "labels/train/a.txt": YOLO_LINES,
        "labels/train/unopened.txt": "",
        "pets.yml": "names: [cat, dog]\npath: .\ntrain: train.txt",
    },
    "Roboflow": {"a.jpg": PHOTO, "_annotations.coco.json": build_coco(*BOTH, categories=ROBOFLOW)},
    "CVAT": {
        "images/default/a.jpg": PHOTO,
        "images/default/undrawn.jpg": PHOTO,
        "annotations/instances_default.json": build_coco(
            *BRUSHED, files=["a.jpg", "undrawn.jpg"], attributes={"occluded": False}
        ),
    },
    "a path from another machine": {"photos/A.JPG": PHOTO, "x.json": build_coco(*BOTH, files=["C:\\work\\A.JPG"])},
    "YOLO": {"images/a.jpg": PHOTO, "labels/a.txt": YOLO_LINES, "data.yaml": "names: [cat, dog]"},
    "YOLO from Windows": {
        "images/train/a.jpg": PHOTO,
        "labels/train/a.txt": "\ufeff" + YOLO_LINES.replace("\n", " \r\n\r\n"),
        "labels/train/classes.txt": "cat\ndog",
        "data.yaml": "\ufeffnames:\r\n  1: dog\r\n  0: cat\r\n",
    },
    "YOLO from Roboflow": {
        "train/images/a.jpg": PHOTO,
        "train/labels/a.txt": YOLO_LINES,
        "data.yaml": "names: [cat, dog]",
    },
}


@pytest.mark.parametrize("name", SAME)
def test_coco_and_yolo_variants_give_the_same_mask(name):
    _, classes, [mask] = read_directory(SAME[name])
    assert classes == CLASSES and np.array_equal(mask, LABELS)


@pytest.mark.parametrize("order", [1, -1])
def test_smaller_object_is_on_top_in_any_order(order):
    expected = np.where(LABELS == 1, 1, 2)
    everything = (7, [[0, 0, 80, 0, 80, 60, 0, 60]], 0)
    assert np.array_equal(
        read_directory({"a.jpg": PHOTO, "x.json": build_coco(*[BOTH[0], everything][::order])})[2][0], expected
    )
    shutil.rmtree("set")
    assert np.array_equal(
        read_directory(build_yolo("\n".join([YOLO_LINES.split("\n")[0], "1 0 0 1 0 1 1 0 1"][::order])))[2][0], expected
    )


@pytest.mark.parametrize("seed", range(6))
def test_polygons_match_pycocotools(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random((300, 200)) < [0, 1, 0.5, 0.001, 0.999, 0.1][seed]
    assert np.array_equal(
        rasterize_objects([(read_segmentation(encode_compressed_rle(mask), (200, 300)), 1)], (200, 300)), mask
    )
    polygon = rng.uniform(-20, 320, 12).tolist()
    expected = coco_masks.decode(coco_masks.frPyObjects([polygon], 300, 200))[..., 0]
    assert np.array_equal(rasterize_objects([(read_segmentation([polygon], (200, 300)), 1)], (200, 300)), expected)


def test_polygon_without_an_area_is_a_line():
    _, _, [mask] = read_directory({"a.jpg": PHOTO, "x.json": build_coco((3, [[5, 9, 30, 9, 30, 9]], 0))})
    assert mask.sum() == mask[9, 5:31].sum() == 26


def test_read_segmentation_memory_is_independent_of_image_size():
    tracemalloc.start()
    outline = read_segmentation([CAT], (15_000, 15_000))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert outline.area == 900 and peak < 10**6


def write_rotated():
    """80x60 as it is stored, and 60x80 upright."""
    exif = Image.Exif()
    exif[0x0112] = 6
    PHOTO.save(file := io.BytesIO(), "JPEG", exif=exif)
    return file.getvalue()


def test_label_studio_points_are_rescaled_on_exif_rotated_image():
    top_left_quarter = (3, [[0, 0, 40, 0, 40, 30, 0, 30]], 0)
    _, _, [mask] = read_directory(
        {"a.jpg": write_rotated(), "x.json": mark_as_label_studio(build_coco(top_left_quarter))}
    )
    assert mask.shape == (80, 60) and mask.sum() == mask[:40, :30].sum() == 1200


def test_unannotated_image_is_negative_and_unopened_image_is_counted(capsys):
    images = dict.fromkeys(["images/a.jpg", "images/b.jpg", "images/c.jpg"], PHOTO)
    yolo = {"labels/a.txt": YOLO_LINES, "labels/b.txt": "", "data.yaml": "names: [no, 1.0]"}
    _, classes, masks = read_directory(images | yolo)
    assert classes[1:] == ["no", "1.0"] and [mask.any() for mask in masks] == [True, False]
    _, _, masks = read_directory({"x.json": build_coco(*BOTH, files=["a.jpg", "b.jpg"])})
    assert [mask.any() for mask in masks] == [True, False]
    assert capsys.readouterr().out.count("1 of the 2 images show no object") == 2


def build_yolo(lines, settings="names: [cat, dog]"):
    return {"images/a.jpg": PHOTO, "labels/a.txt": lines, "data.yaml": settings}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jpg": PHOTO, "x.json": build_coco(BOTH[0], (7, [], 0))}, "1 boxes without a segmentation, on a.jpg"),
        ({"x.json": build_coco(*BOTH)}, "a.jpg is missing"),
        ({"a.jpg": PHOTO.resize((40, 30)), "x.json": build_coco(*BOTH)}, r"80x60 and its image is 40x30 \(a.jpg"),
        ({"a.jpg": PHOTO, "x.json": build_coco((5, [CAT], 0))}, "does not list"),
        ({"a.jpg": PHOTO, "x.json": build_coco((3, encode_compressed_rle(LABELS.T), 0))}, "run lengths are for 60x80"),
        ({"a.jpg": PHOTO, "x.json": build_coco((3, {"size": [60, 80], "counts": [5, 5]}, 0))}, "invalid segmentation"),
        ({"a.jpg": PHOTO, "x.json": build_coco((3, {"size": [60, 80], "counts": "55"}, 0))}, "invalid segmentation"),
        ({"a.jpg": PHOTO, "x.json": build_coco((3, [[0, 0, 1e9, 0, 5, 5]], 0))}, "far outside"),
        ({"a.jpg": PHOTO, "x.json": build_coco(*BOTH), "y.json": build_coco(*BOTH)}, "x.json and again in .*y.json"),
        ({"p/a.jpg": PHOTO, "q/a.jpg": PHOTO, "x.json": build_coco(*BOTH)}, "may be"),
        (
            {"a.jpg": PHOTO, "x.json": build_coco((3, [[0.1, 0.1, 0.5, 0.1, 0.5, 0.5]], 0))},
            "annotation 0, on a.jpg .*fractions",
        ),
        ({"a.jpg": PHOTO, "x.json": build_coco((3, [[1, 1, 70, 50]], 0))}, "annotation 0.*fewer than 3 points"),
        (
            {"a.jpg": PHOTO, "x.json": build_coco((3, {"size": [10**6, 10**6], "counts": "0"}, 0))},
            "run lengths are for",
        ),
        (
            {"a.jpg": PHOTO, "x.json": build_coco(*BOTH, files=["a.jpg", "b.jpg"]).replace('1, "file', '0, "file')},
            "same id",
        ),
        ({"a.jpg": PHOTO, "x.json": "[" * 100_000}, "x.json is not JSON"),
        ({"a.jpg": write_rotated(), "x.json": build_coco(*BOTH)}, "EXIF"),
        (build_yolo(YOLO_LINES, "kpt_shape: [3, 2]\nnames: [cat, dog]"), "keypoints"),
        (build_yolo("0 .5 .5 .2 .2 .4 .4 2 .5 .5 2"), "keypoints"),
        (build_yolo("0 .5 .1 .9 .5 .5 .9 .1 .5"), "oriented boxes"),
        (build_yolo("0 0.5 0.5 0.2 0.2"), "box without a polygon"),
        (build_yolo("2 0 0 1 0 1 1"), "class 2"),
        (build_yolo("0 5 10 35 10 35 40"), "not pixels"),
        (build_yolo("0 0 0 1 0 1 1 0.9"), "three or more points"),
        (build_yolo("0 0,1 0,1 0,5 0,1 0,5 0,5"), "a class and its points"),
        (build_yolo(YOLO_LINES, "nc: 2"), "names:"),
    ],
)
def test_invalid_coco_or_yolo_input_is_reported(files, message):
    with pytest.raises((ValueError, OSError), match=message):
        read_directory(files)


@pytest.mark.parametrize("layout", ["{split}/{kind}/a.{suffix}", "{kind}/{split}/a.{suffix}"])
def test_both_yolo_layouts_are_datasets(layout):
    files = {"data.yaml": "names: [cat, dog]"}
    for split in ("train", "val"):
        files[layout.format(split=split, kind="images", suffix="jpg")] = PHOTO
        files[layout.format(split=split, kind="labels", suffix="txt")] = YOLO_LINES
    dataset = data.read_dataset("folder", write_files(files))
    assert [len(dataset.train), len(dataset.val)] == [1, 1] and np.array_equal(dataset.val[0].load_labels(), LABELS)


def test_cvats_subsets_are_a_dataset():
    files = {f"images/{split}/a.jpg": PHOTO for split in ("Train", "Validation")}
    files |= {
        "annotations/instances_Train.json": build_coco(*BOTH),
        "annotations/instances_Validation.json": build_coco(BOTH[1]),
    }
    dataset = data.read_dataset("folder", write_files(files))
    assert dataset.val[0].image_path.parent.name == "Validation" and set(np.unique(dataset.val[0].load_labels())) == {
        0,
        2,
    }


@pytest.mark.parametrize("join", [read_separate_directories, read_split_directories])
def test_directories_of_different_formats_are_merged_by_class_name(join):
    first = write_files(build_plain(Image.fromarray(LABELS), classes="ground\nDog\nhen"), "first")
    _, classes, ([one], [other]), _ = join([first, write_files(SAME["polygons"], "second") / "labels.json"])
    assert classes == ["ground", "Dog", "hen", "cat"]
    assert np.array_equal(one.load_labels(), LABELS) and np.array_equal(
        other.load_labels(), np.uint8([0, 3, 1])[LABELS]
    )
