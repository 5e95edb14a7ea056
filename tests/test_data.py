import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import data
from engine.checks import check_masks
from engine.samples import Sample
from models.segmenter.images import read_image
from models.segmenter.masks import build_label_lookup_table, read_mask
from tests.helpers import ROOT, write_ade20k, write_cityscapes, write_voc


def list_ids(samples):
    return [sample.id for sample in samples]


def test_voc_is_found_from_its_parents(voc, capsys):
    for root in (voc, voc.parent, voc.parent.parent):
        assert len(data.read_dataset("voc", root).train) == 10
        assert f"without SBD's masks (train.txt) at {voc}: 10 training and 20 validation" in capsys.readouterr().out


def test_missing_voc_error_lists_remedies_and_never_uses_demo():
    demo = data.read_dataset("demo", "datasets")
    assert "not real data" in demo.variant
    pools = data.build_support_pools(demo, check_masks(demo.val, demo.classes).class_pixel_counts, [1, 2], 5)
    assert all(any(support.rank == 0 for support in pool) for pool in pools)
    with pytest.raises(FileNotFoundError, match=r"--root.*--download.*--data demo"):
        data.read_dataset("voc", "datasets")


def test_download_goes_through_torchvision_once(monkeypatch):
    urls = []

    def fetch(url, root, **_):
        urls.append(url)
        write_voc(Path(root, "VOCdevkit", "VOC2012"))

    monkeypatch.setattr(torchvision.datasets.voc, "download_and_extract_archive", fetch)
    assert [len(data.read_dataset("voc", "datasets", download=True).val) for _ in range(2)] == [20, 20]
    assert [url.split("/")[-1] for url in urls] == ["VOCtrainval_11-May-2012.tar"]


def test_augmented_masks_train_on_all_but_validation_or_on_their_list(voc):
    augmented = shutil.copytree(voc / "SegmentationClass", voc / "SegmentationClassAug")
    shutil.copy(augmented / "train_00.png", augmented / "extra.png")
    (augmented / "._extra.png").touch()
    dataset = data.read_dataset("voc", voc)
    assert list_ids(dataset.train) == ["extra", *(f"train_{i:02}" for i in range(10))]
    assert "with SBD's" in dataset.variant
    assert {sample.mask_path.parent.name for sample in dataset.val} == {"SegmentationClass"}
    (voc / "ImageSets/Segmentation/train_aug.txt").write_text("extra\ntrain_03\n")
    assert [sample.mask_path for sample in data.read_dataset("voc", voc).train] == [
        augmented / "extra.png",
        augmented / "train_03.png",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "train_01\ntrain_02",
        "\ufefftrain_01 \r\n\r\n  train_02.jpg\r\ntrain_01\r\n",
        "JPEGImages/train_01.jpg SegmentationClass/train_01.png\ntrain_02",
        "train_01\n/JPEGImages/train_02.jpg\t/SegmentationClass/train_02.png",
        "JPEGImages\\train_01.jpg SegmentationClass\\train_01.png\ntrain_02",
    ],
)
def test_lists_with_bom_crlf_and_backslashes_are_read(voc, text):
    Path("list.txt").write_bytes(text.encode())
    assert data.read_dataset("voc", voc, train_list="list.txt").train == data.read_dataset("voc", voc).train[1:3]


@pytest.mark.parametrize(
    ("content", "message"), [(b"a b c", "neither an id"), ("a".encode("utf-16"), "UTF-8"), (b"", "needs")]
)
def test_invalid_lists_are_refused(voc, content, message):
    Path("list.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        data.read_dataset("voc", voc, train_list="list.txt")


def test_index_masks_of_any_depth_give_the_same_ids():
    labels = np.array([[0, 3], [255, 20]], np.uint8)
    for image in (Image.fromarray(labels), Image.fromarray(labels).convert("P"), Image.fromarray(labels.astype("u2"))):
        image.save("mask.png")
        assert np.array_equal(read_mask(Path("mask.png")), labels)


def test_exif_rotated_image_is_read_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 20)).save("photo.jpg", exif=exif)
    assert Sample("", Path("photo.jpg"), Path()).size == read_image(Path("photo.jpg")).size == (20, 30)


def test_folds_and_label_lookup_tables(voc):
    dataset = data.read_dataset("voc", voc)
    assert [data.split_classes(dataset, str(i))[1] for i in range(4)] == [
        [*range(5 * i + 1, 5 * i + 6)] for i in range(4)
    ]
    assert data.split_classes(dataset, "none") == (list(range(21)), [])
    assert build_label_lookup_table(data.split_classes(dataset, "1")[0])[[0, 5, 6, 10, 11, 20, 255]].tolist() == [
        0,
        5,
        0,
        0,
        6,
        15,
        255,
    ]
    assert data.SupportSample(None, 7, 0).build_lookup_table([6, 7, 8])[[0, 1, 6, 7, 8, 20, 255]].tolist() == [
        0,
        0,
        255,
        2,
        255,
        0,
        255,
    ]


def test_ade20k_and_cityscapes_label_maps():
    dataset = data.read_dataset("ade20k", write_ade20k(Path("ade")))
    assert dataset.val[0].load_labels()[0, :4].tolist() == [255, 0, 1, 149]
    assert dataset.classes[::149] == ["thing 1", "thing 150"]
    Image.new("L", (80, 70), 151).save(dataset.val[0].mask_path)
    with pytest.raises(ValueError, match="label 151"):
        check_masks(dataset.val, dataset.classes)
    sample = data.read_dataset("cityscapes", write_cityscapes(Path("city"))).val[0]
    Image.fromarray(np.arange(34, dtype=np.uint8)[None]).save(sample.mask_path)
    used = [7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33]
    assert sample.load_labels()[0].tolist() == [used.index(i) if i in used else 255 for i in range(34)]


def test_build_dataset_gives_normalized_images_and_the_folds_labels(voc):
    train_set = data.build_dataset("voc", voc, split="train", fold=0, size=56)
    image, labels = train_set[0]  # 112x84, with an aeroplane and a bus
    source = Image.open(voc / "JPEGImages/train_00.jpg").resize((56, 42), Image.Resampling.BICUBIC)
    expected = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(v2.PILToTensor()(source) / 255)
    torch.testing.assert_close(image, expected)
    assert (labels.shape, labels.dtype, len(train_set), len(train_set.classes)) == ((42, 56), torch.int64, 10, 16)
    assert (labels[21, 5], train_set.classes[labels[21, 50]]) == (0, "bus")
    val_set = data.build_dataset("voc", voc, split="val", fold=0)
    assert [val_set.classes[label] for label in val_set[0][1][42, [10, 100]]] == ["aeroplane", "bus"]
    assert val_set.classes[:16] == train_set.classes
    assert data.build_dataset("voc", voc).classes == data.VOC_CLASSES


def test_build_dataset_refuses_bad_arguments_and_labels(voc):
    for arguments, message in (({"split": "test"}, "got 'test'"), ({"fold": -1}, "folds 0 to 3")):
        with pytest.raises(ValueError, match=message):
            data.build_dataset("voc", voc, **arguments)
    Image.new("L", (112, 84), 77).save(voc / "SegmentationClass/train_03.png")
    with pytest.raises(ValueError, match="label 77"):
        data.build_dataset("voc", voc, fold=0)


def test_collate_padded_pads_right_and_bottom():
    images, labels = data.collate_padded([(torch.ones(3, *size), torch.ones(size).long()) for size in ((1, 2), (2, 1))])
    assert images[:, 0].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    assert labels.tolist() == [[[1, 1], [255, 255]], [[1, 255], [1, 255]]]


def test_stock_loader_with_spawned_workers_gives_the_same_batches(voc):
    dataset = data.build_dataset("voc", voc, split="train", fold=0, size=56)
    loader = DataLoader(dataset, 4, collate_fn=data.collate_padded, num_workers=1, multiprocessing_context="spawn")
    torch.testing.assert_close(list(loader), list(DataLoader(dataset, 4, collate_fn=data.collate_padded)))


def test_every_dataset_can_be_pickled_for_spawned_workers(custom_dataset):
    for name, root in {
        "ade20k": write_ade20k(Path("a")),
        "cityscapes": write_cityscapes(Path("c")),
        "folder": custom_dataset,
    }.items():
        dataset = data.build_dataset(name, root, split="val", size=32)
        torch.testing.assert_close(pickle.loads(pickle.dumps(dataset))[0], dataset[0])


def test_manuals_example_runs(voc):
    code = (ROOT / "docs/datasets.md").read_text("utf-8").split("```python\n")[1].partition("```")[0]
    exec(code, names := {})
    assert names["images"].shape == (8, 3, 448, 448) and len(names["support_labels"]) == 5
