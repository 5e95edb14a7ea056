import numpy as np
import pytest
from PIL import Image

import data
from engine import checks, samples
from engine.checks import check_masks
from tests.helpers import write_labeled_directories


def test_check_masks_reports_all_invalid_files(voc):
    masks = voc / "SegmentationClass"
    (masks / "train_01.png").unlink()
    Image.new("L", (5, 6)).save(masks / "train_02.png")
    Image.new("L", (112, 84), 77).save(masks / "train_03.png")
    (voc / "JPEGImages/train_04.jpg").write_text("not a photo")
    dataset = data.read_dataset("voc", voc)
    with pytest.raises(ValueError, match=r"01.png is missing.*02.png is 5x6.*03.png holds the label 77.*04.jpg cannot"):
        check_masks(dataset.train, dataset.classes)


def test_cached_check_equals_the_plain_one_and_follows_edits(voc, monkeypatch):
    def check_dataset():
        dataset = data.read_dataset("voc", voc)
        pixel_counts, digest = checks.check_dataset(dataset, "cache")
        counts = [pixel_counts[sample].tolist() for sample in dataset.train + dataset.val]
        return counts, digest, checks.compute_image_digests(dataset.train + dataset.val, dataset)

    expected = check_dataset()
    monkeypatch.setattr(checks, "MIN_CACHED_SAMPLES", 1)
    assert check_dataset() == expected
    with monkeypatch.context() as patch:
        patch.setattr(checks, "check_sample", None)
        patch.setattr(samples, "read_image", None)
        assert check_dataset() == expected
    Image.new("L", (112, 84), 77).save(voc / "SegmentationClass/train_03.png")
    with pytest.raises(ValueError, match="holds the label 77"):
        check_dataset()


def test_class_list_without_background_is_an_error(tmp_path):
    (write_labeled_directories(tmp_path) / "classes.txt").write_text("\n".join("abcdefg"))
    dataset = data.read_dataset("folder", tmp_path)
    with pytest.raises(ValueError, match="leave out background"):
        check_masks(dataset.train, dataset.classes)


def test_black_and_white_masks_are_never_trained_on_as_background_and_ignored(tmp_path):
    dataset = data.read_dataset("folder", write_labeled_directories(tmp_path))
    for sample in dataset.train:
        Image.fromarray(np.uint8(255) * (sample.load_labels() > 0)).save(sample.mask_path)
    with pytest.raises(ValueError, match="only 0 and 255"):
        check_masks(dataset.train, dataset.classes)
