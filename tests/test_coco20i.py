import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import data
from engine import checks
from engine.checks import check_dataset
from tests.helpers import make_synthetic_sample, raise_on_call

CATEGORIES = [{"id": number, "name": f"thing {number}"} for number in (1, 2, 4, 7, 9, 13, 20, 90)]


def block(mask, label):
    rows, columns = np.nonzero(mask == label)
    left, top, right, bottom = (int(x) for x in (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1))
    return [left, top, right, top, right, bottom, left, bottom]


@pytest.fixture
def coco(tmp_path):
    """The scenes as COCO 2014, with a crowd, a second polygon, an overlap, and an image without annotations."""
    root, rng = tmp_path / "datasets" / "coco", np.random.default_rng(0)
    (root / "annotations").mkdir(parents=True)
    for split, count in (("train2014", 11), ("val2014", 21)):
        (root / split).mkdir()
        images, annotations = [], []
        for i in range(count):
            image, mask = make_synthetic_sample(i, rng)
            image.save(root / split / f"COCO_{split}_{i:012}.jpg", quality=95)
            images.append({"id": i, "file_name": f"COCO_{split}_{i:012}.jpg"})
            images[-1] |= {"width": image.width, "height": image.height}
            objects = [(label, [block(mask, label), [50, 0, 55, 0, 55, 5]], 0) for label in (1 + i % 5, 6 + i % 2)]
            objects.append((8, [(rng.random(6) * 30).tolist()], 0))
            objects.append((3, {"size": list(mask.shape), "counts": [0, mask.size]}, 1))
            for label, outline, is_crowd in objects if i < count - 1 else []:
                own = {"category_id": CATEGORIES[label - 1]["id"], "segmentation": outline, "iscrowd": is_crowd}
                annotations.append({"id": len(annotations), "image_id": i} | own)
        content = {"images": images, "annotations": annotations, "categories": CATEGORIES}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))
    return root


def test_masks_are_opencvs_first_polygons_in_order_without_crowds(coco):
    dataset, oracle = data.read_dataset("coco", "datasets"), COCO(coco / "annotations/instances_val2014.json")
    assert (len(dataset.train), len(dataset.val)) == (10, 20)
    assert dataset.folds[1] == ["thing 2", "thing 13"]
    for number, sample in enumerate(dataset.val):
        expected = np.zeros(sample.size[::-1], np.uint8)
        for annotation in oracle.loadAnns(oracle.getAnnIds([number], iscrowd=False)):
            label = 1 + [x["id"] for x in CATEGORIES].index(annotation["category_id"])
            cv2.fillPoly(expected, np.int32(annotation["segmentation"][:1]).reshape(1, -1, 2), label)
        assert np.array_equal(sample.load_labels(), expected)


def test_masks_are_decoded_once_until_the_json_or_an_image_changes(coco, monkeypatch):
    calls = raise_on_call(monkeypatch, checks, "check_sample", 0)

    def survey():
        return check_dataset(data.read_dataset("coco", coco), "cache")

    first, second = survey(), survey()
    assert len(calls) == 30 and first.digest == second.digest
    assert np.array_equal(list(first.class_pixel_counts.values()), list(second.class_pixel_counts.values()))
    assert [(x.size, x.file_digest) for x in first.class_pixel_counts] == [
        (x.size, x.file_digest) for x in second.class_pixel_counts
    ]
    image = next(coco.glob("val2014/*0.jpg"))
    Image.open(image).rotate(180).save(image)
    assert survey().digest != first.digest and len(calls) == 50
    file = coco / "annotations/instances_train2014.json"
    file.write_text(file.read_text().replace('"category_id": 90', '"category_id": 1'))
    assert not next(iter(survey().class_pixel_counts.values()))[8]
    image.unlink()
    with pytest.raises(FileNotFoundError, match=image.name):
        survey()


def test_all_three_methods_run_without_a_feature_cache_on_a_part_of_the_list(
    coco, run_train_base, run_gfss, monkeypatch
):
    monkeypatch.setattr("engine.cache.RESERVED_DISK_BYTES", 2**62)
    monkeypatch.setattr(data, "COCO_QUERIES_PER_RUN", 12)
    run_train_base("--data coco --recipe fast --lr 0.1 --epochs 8")
    (coco / "annotations/instances_train2014.json").unlink()  # scoring does not read it
    results = run_gfss("--method paper,diam,match --steps 30")
    assert results["protocol"]["novel"] == ["thing 1", "thing 9"]
    assert results["protocol"]["queries_scored"] == [12, 12]
    assert results["methods"]["match"]["novel"] > 30 and len(results["methods"]) == 3
    assert not list(Path("cache").glob("dinov2*/*"))


def test_pascal_10i_holds_out_ten_classes(voc):
    dataset = data.read_dataset("voc10", voc)
    assert data.split_classes(dataset, "0") == ([0, *range(11, 21)], list(range(1, 11)))
    assert data.split_classes(dataset, "1")[1] == list(range(11, 21))
    with pytest.raises(ValueError, match="folds 0 to 1"):
        data.split_classes(dataset, "2")
