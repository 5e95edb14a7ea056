"""The datasets as torch Datasets, their folds, and the few-shot episode sampler.

    train_set = data.build_dataset("voc", "datasets", split="train", fold=0, size=448)
    loader = DataLoader(train_set, batch_size=8, shuffle=True, collate_fn=data.collate_padded)
    for support_set, query_set in data.build_episodes("voc", "datasets", fold=0, shots=1, size=448): ...

Shapes: B batch, H W pixels.
"""

import argparse
import random
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.checks import ClassPixelCounts, check_dataset
from engine.files import image_files, read_json, read_lines
from engine.samples import Dataset, Sample
from models.segmenter import class_names
from models.segmenter.files import InputError
from models.segmenter.images import print_unused_bands
from models.segmenter.masks import (
    IGNORE_INDEX,
    MaskValue,
    build_label_lookup_table,
    get_label_by_id,
    read_mask,
    resize_mask,
)
from models.segmenter.network import Resizer, normalize_images

PASCAL_5I = [
    ["aeroplane", "bicycle", "bird", "boat", "bottle"],
    ["bus", "car", "cat", "chair", "cow"],
    ["diningtable", "dog", "horse", "motorbike", "person"],
    ["pottedplant", "sheep", "sofa", "train", "tvmonitor"],
]
VOC_CLASSES = ["background", *(name for fold in PASCAL_5I for name in fold)]
SBD_TRAIN_LISTS = (
    "lists/pascal/train.txt",  # DIaM's
    "ImageSets/Segmentation/train_aug.txt",  # DeepLab's
    "ImageSets/Segmentation/trainaug.txt",
)
ADE20K_CLASS_COUNT = 150
CITYSCAPES_CLASSES = {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light",
    20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car", 27: "truck",
    28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle",
}  # fmt: skip
COCO_QUERIES_PER_RUN = 10_000
FOLD_COUNT = 4  # of COCO-20i and of --data folder
SPLIT_NAMES = (("train", "training"), ("val", "valid", "validation"))
SEARCH_DEPTH = 4
CLASS_LIST_FILES = ("classes.txt", "class_names.txt", "labels.txt", "labelmap.txt")
NON_CLASS_NAMES = ("background", "ignore", "void", "other")
OFFICIAL_VAL_COUNTS = {"coco": 40_137, "ade20k": 2000, "cityscapes": 500}
MIN_SUPPORT_PIXELS = 16_384
MIN_FALLBACK_PIXELS = 2_048
FLIP_AXES = ((), (1,), (0,), (0, 1))  # none, horizontal, vertical, both


# Each dataset's files


class Request(NamedTuple):
    """The flags that say where a dataset is and how to read it."""

    root: Path
    train_list: str | None = None
    val_list: str | None = None
    download: bool = False
    void: int | None = None
    bands: Sequence[int] | None = None
    training: bool = True  # if False, a training split that is slow to list may be omitted


def find_root(root: Path, marker: str) -> Path | None:
    """Return the nearest directory, at or under `root`, that contains the relative path `marker`."""
    for depth in range(SEARCH_DEPTH):
        matches = sorted(path.parents[marker.count("/")] for path in root.glob("*/" * depth + marker))
        if any(path.name == "VOC2012" for path in matches):  # VOCdevkit may hold other years too
            matches = [path for path in matches if path.name == "VOC2012"]
        if len(matches) > 1:
            raise InputError(f"{root} holds several datasets: {', '.join(map(str, matches))}. Pass one as --root.")
        if matches:
            return matches[0]
    return None


def require_root(root: Path, marker: str, dataset_name: str, remedy: str) -> Path:
    directory = find_root(root, marker)
    if not directory:
        raise FileNotFoundError(
            f"there is no {dataset_name} (a directory with {marker}) under {root}.\n"
            f"Point to yours with --root DIR, {remedy}, or try generated scenes with --data demo."
        )
    return directory


def check_class_lists(root: Path, expected: list[str], may_have_others: bool = False) -> None:
    """Refuse a user's own classes in a benchmark's layout, which would be trained under the benchmark's names."""

    def simplify(name: str) -> str:
        return re.sub(r"[\W_\d]", "", re.split("[:,;]", name)[0].casefold())

    keys = [simplify(name) for name in expected if name != "background"]
    candidates = (directory / name for directory in (root, root.parent) for name in CLASS_LIST_FILES)
    for path in filter(Path.is_file, candidates):
        listed = [simplify(line) for line in read_lines(path) if not line.startswith("#")]
        listed = [key for key in listed if key in keys or not (may_have_others or key in NON_CLASS_NAMES)]
        if listed != keys:
            raise InputError(
                f"{path} does not list the benchmark's classes, which this --data would use. "
                "Read your own classes with --data folder, from a train and a val directory."
            )


def download_voc(root: Path) -> None:
    from torchvision.datasets import voc  # importing torchvision takes two seconds

    try:
        voc.VOCSegmentation(root, year="2012", download=True)
    except (OSError, RuntimeError) as error:
        url = voc.DATASET_YEAR_DICT["2012"]["url"]
        raise OSError(f"cannot download {url} ({error}).\nUnpack a copy of it and pass that as --root.") from error


def read_voc_list(path: Path, root: Path, mask_directories: list[str]) -> list[Sample]:
    """Each line is an id or an "image mask" pair. An id takes its mask from the first directory that has one."""
    samples = {}
    for line in read_lines(path):
        match [word.replace("\\", "/") for word in line.split()]:
            case [name]:
                name = name.removesuffix(".jpg")
                image = root / "JPEGImages" / f"{name}.jpg"
                masks = [root / directory / f"{name}.png" for directory in mask_directories]
                mask = next(filter(Path.exists, masks), masks[0])
            case [_, _] as pair:  # DeepLab's lists start their relative paths with a slash
                image, mask = (root / name if (root / name).exists() else root / name.lstrip("/") for name in pair)
            case _:
                raise InputError(f'{path} has the line "{line}", which is neither an id nor an "image mask" pair.')
        samples[image.stem] = Sample(image.stem, image, mask)
    return list(samples.values())


def read_voc(request: Request) -> Dataset:
    if request.download and not find_root(request.root, "JPEGImages"):
        download_voc(request.root)
    root = require_root(request.root, "JPEGImages", "PASCAL VOC", "fetch it (2 GB) with --download")
    check_class_lists(root, VOC_CLASSES)
    list_directory = root / "ImageSets" / "Segmentation"
    sbd_masks = sorted((root / "SegmentationClassAug").glob("[!.]*.png"))
    mask_directories = ["SegmentationClass", "SegmentationClassAug"] if sbd_masks else ["SegmentationClass"]
    val = read_voc_list(Path(request.val_list or list_directory / "val.txt"), root, mask_directories)

    train_list: Path | None = list_directory / "train.txt"
    if request.train_list:
        train_list = Path(request.train_list)
    elif sbd_masks:
        train_list = next((root / name for name in SBD_TRAIN_LISTS if (root / name).exists()), None)
    if train_list:
        train = read_voc_list(train_list, root, mask_directories[::-1])
    else:
        val_ids = {sample.id for sample in val}
        masks = [mask for mask in sbd_masks if mask.stem not in val_ids]
        train = [Sample(mask.stem, root / "JPEGImages" / f"{mask.stem}.jpg", mask) for mask in masks]

    uses_sbd = any(sample.mask_path.parent.name == "SegmentationClassAug" for sample in train)
    source = train_list.name if train_list else "all but the validation images"
    variant = f"PASCAL VOC {'with' if uses_sbd else 'without'} SBD's masks ({source}) at {root}"
    return Dataset(variant, list(VOC_CLASSES), train, val, PASCAL_5I)


def read_voc10(request: Request) -> Dataset:
    return replace(read_voc(request), folds=[VOC_CLASSES[1:11], VOC_CLASSES[11:]])


def draw_coco_mask(_: Path, polygons: list[tuple[np.ndarray, int]], shape: tuple[int, int]) -> np.ndarray:
    """Draw (points, label) pairs as DIaM does: by OpenCV, with later objects over earlier ones."""
    import cv2

    mask = np.zeros(shape, np.uint8)
    for points, label in polygons:
        cv2.fillPoly(mask, [points], label)
    return mask


def read_coco_split(root: Path, split: str) -> tuple[list[str], list[Sample]]:
    """Return the category names in the file's order, and the images that have an annotation."""
    path = root / "annotations" / f"instances_{split}.json"
    image_directory = root / "images" / split if (root / "images" / split).is_dir() else root / split
    match read_json(path):
        case {"categories": list(categories), "annotations": list(annotations), "images": list(images)}:
            labels = {category["id"]: label for label, category in enumerate(categories, 1)}
        case _:
            raise InputError(f"{path} is not COCO's instance annotations. Unpack annotations_trainval2014.zip again.")
    polygons_by_image: dict[int, list[tuple[np.ndarray, int]]] = defaultdict(list)
    for annotation in annotations:
        polygons = polygons_by_image[annotation["image_id"]]
        if not annotation["iscrowd"]:
            first_polygon = np.reshape(annotation["segmentation"][0], (-1, 2)).astype(np.int32)
            polygons.append((first_polygon, labels[annotation["category_id"]]))
    samples = []
    for image in sorted(images, key=lambda image: image["id"]):
        if image["id"] in polygons_by_image:
            shape = image["height"], image["width"]
            read = partial(draw_coco_mask, polygons=polygons_by_image[image["id"]], shape=shape)
            samples.append(Sample(Path(image["file_name"]).stem, image_directory / image["file_name"], path, read))
    return [category["name"] for category in categories], samples


def read_coco(request: Request) -> Dataset:
    marker = "annotations/instances_val2014.json"
    root = require_root(request.root, marker, "COCO 2014", "unpack its train, val and annotations archives there")
    names, val = read_coco_split(root, "val2014")
    train_names, train = read_coco_split(root, "train2014") if request.training else (names, [])
    if train_names != names:
        raise InputError(f"the two files in {root / 'annotations'} list different categories. Unpack them again.")
    folds = [names[fold::FOLD_COUNT] for fold in range(FOLD_COUNT)]
    dataset = Dataset(f"COCO 2014 at {root}", ["background", *names], train, val, folds)
    return replace(dataset, fixed_split=True, one_mask_file=True, queries_per_run=COCO_QUERIES_PER_RUN)


def get_ade20k_label(entry: MaskValue) -> int | None:
    value = get_label_by_id(entry)
    if value is None or value > ADE20K_CLASS_COUNT:  # unchanged, so that the mask check reports the stored value
        return value
    return value - 1 if value else IGNORE_INDEX


def read_ade20k_classes(path: Path) -> list[str]:
    values = range(1, ADE20K_CLASS_COUNT + 1)
    if not path.exists():
        return [f"class {value}" for value in values]
    rows = (re.match(r"(\d+)(?:\s+[\d.]+){3}\s+([^,\t]+)", line) for line in read_lines(path))
    first_synonyms = {int(row[1]): row[2] for row in rows if row}
    names = [first_synonyms.get(value, "") for value in values]
    if len(set(names) - {""}) != ADE20K_CLASS_COUNT:
        raise InputError(f"{path} does not name the classes 1 to 150. Restore it from ADEChallengeData2016.zip.")
    return names


def read_ade20k(request: Request) -> Dataset:
    root = require_root(request.root, "annotations/validation", "ADE20K", "unpack ADEChallengeData2016.zip there")
    read = partial(read_mask, rule=get_ade20k_label)

    def list_samples(split: str) -> list[Sample]:
        return [
            Sample(f"{split}/{image.stem}", image, root / "annotations" / split / f"{image.stem}.png", read)
            for image in image_files(root / "images" / split)
        ]

    classes = read_ade20k_classes(root / "objectInfo150.txt")
    check_class_lists(root, classes)
    return Dataset(f"ADE20K at {root}", classes, list_samples("training"), list_samples("validation"), fixed_split=True)


def get_cityscapes_label(entry: MaskValue) -> int | None:
    if entry.value is None:
        return None
    return list(CITYSCAPES_CLASSES).index(entry.value) if entry.value in CITYSCAPES_CLASSES else IGNORE_INDEX


def read_cityscapes(request: Request) -> Dataset:
    remedy = "unpack its leftImg8bit and gtFine archives there"
    root = require_root(request.root, "leftImg8bit/val", "Cityscapes", remedy)
    read = partial(read_mask, rule=get_cityscapes_label)

    def list_samples(split: str) -> list[Sample]:
        samples = []
        for image in sorted(root.glob(f"leftImg8bit/{split}/*/[!.]*_leftImg8bit.png")):
            sample_id = f"{split}/{image.parent.name}/{image.name.removesuffix('_leftImg8bit.png')}"
            samples.append(Sample(sample_id, image, root / "gtFine" / f"{sample_id}_gtFine_labelIds.png", read))
        return samples

    classes = list(CITYSCAPES_CLASSES.values())
    check_class_lists(root, classes, may_have_others=True)
    return Dataset(f"Cityscapes at {root}", classes, list_samples("train"), list_samples("val"), fixed_split=True)


def find_split_directory(root: Path, names: tuple[str, ...]) -> Path:
    """Ultralytics and CVAT keep their splits under images/, and MMSegmentation under img_dir/."""
    directories = [path for pattern in ("*", "images/*", "img_dir/*") for path in sorted(root.glob(pattern))]
    matches = [path for name in names for path in directories if path.is_dir() and path.name.lower() == name]
    if not matches:
        raise FileNotFoundError(
            f"{root / names[0]} is missing. --root holds train/ and val/, each a labeled directory."
        )
    return matches[0]


def read_labeled_directories(request: Request, title: str = "Labeled directories") -> Dataset:
    from engine.labels.formats import read_split_directories  # no benchmark needs the label formats

    directories = [find_split_directory(request.root, names) for names in SPLIT_NAMES]
    format_name, classes, (train, val), _ = read_split_directories(directories, request.void)
    names = classes[1:]
    boundaries = [fold * len(names) // FOLD_COUNT for fold in range(FOLD_COUNT + 1)]
    folds = [names[start:end] for start, end in pairwise(boundaries)]
    return Dataset(f"{title} at {request.root} ({format_name})", classes, train, val, folds)


def read_demo(request: Request) -> Dataset:
    from engine import demo

    root = demo.generate_dataset(request.root / "demo")
    return read_labeled_directories(request._replace(root=root), "Generated demo scenes, not real data,")


class Source(NamedTuple):
    read: Callable[[Request], Dataset]
    has_folds: bool  # only such a dataset serves train_base.py and gfss.py
    options: tuple[str, ...] = ()  # the fields of Request that only some datasets accept


DATASETS = {
    "voc": Source(read_voc, has_folds=True, options=("train_list", "val_list")),
    "voc10": Source(read_voc10, has_folds=True, options=("train_list", "val_list")),
    "coco": Source(read_coco, has_folds=True),
    "ade20k": Source(read_ade20k, has_folds=False),
    "cityscapes": Source(read_cityscapes, has_folds=False),
    "folder": Source(read_labeled_directories, has_folds=True, options=("void",)),
    "demo": Source(read_demo, has_folds=True),
}
FEW_SHOT_DATASETS = [name for name, source in DATASETS.items() if source.has_folds]


def read_dataset(name: str, root: str | Path, training: bool = True, **options: Any) -> Dataset:
    """List the samples of both splits, and print their counts. `options` are fields of Request."""
    if name not in DATASETS:
        raise InputError(f"name must be one of {', '.join(DATASETS)}, got {name!r}.")
    for other_name, source in DATASETS.items():
        for option in set(source.options) - set(DATASETS[name].options):
            if options.get(option) is not None:
                raise InputError(f"--{option.replace('_', '-')} is for --data {other_name}, got --data {name}.")
    dataset = DATASETS[name].read(Request(Path(root), training=training, **options))
    dataset.is_official = len(dataset.val) == OFFICIAL_VAL_COUNTS.get(name)
    class_names.check_printable(dataset.classes, dataset.variant)
    if options.get("bands"):
        dataset.train = [replace(sample, bands=tuple(options["bands"])) for sample in dataset.train]
        dataset.val = [replace(sample, bands=tuple(options["bands"])) for sample in dataset.val]
    print_unused_bands((sample.image_path for sample in dataset.val), options.get("bands"))
    counts = f"{len(dataset.train)} training and {len(dataset.val)}" if dataset.train else len(dataset.val)
    print(f"{dataset.variant}: {counts} validation images")
    if not dataset.val:
        raise InputError(f"{dataset.variant} needs validation images, and has none.")
    if training and not dataset.train:
        raise InputError(f"{dataset.variant} needs training images, and has none.")
    return dataset


def read_dataset_from_args(args: argparse.Namespace, training: bool = True) -> Dataset:
    options = {name: value for name, value in vars(args).items() if name in Request._fields[1:]}
    return read_dataset(args.data, args.root, training, **options)


def split_classes(
    dataset: Dataset, fold: int | str | None, novel_names: Sequence[str] = ()
) -> tuple[list[int], list[int]]:
    """Return the labels of background and the base classes, and of the novel ones: `novel_names`, or the fold's."""
    names = dataset.classes[1:]
    if not novel_names and fold is not None and fold != "none":
        if int(fold) not in range(len(dataset.folds)):
            available = f"folds 0 to {len(dataset.folds) - 1}" if dataset.folds else "no folds"
            raise InputError(f"there is no --fold {fold}: this dataset has {available}.")
        novel_names = dataset.folds[int(fold)]
        if not 0 < len(novel_names) < len(names):
            raise InputError(f"{len(names)} classes are too few for --fold {fold}. Use --fold none or --novel.")
    for name in novel_names:
        if not class_names.contains(names, name):
            raise InputError(f'there is no class "{name}". The classes are: {", ".join(names)}.')
    novel = [class_names.index(dataset.classes, name) for name in novel_names]
    return [label for label in range(len(dataset.classes)) if label not in novel], novel


# Torch Datasets


def collate_padded(items: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Stack (image, labels) pairs, padded at the right and bottom: images with 0, and labels with IGNORE_INDEX."""
    images, labels = zip(*items)
    return stack_padded(images, 0), stack_padded(labels, IGNORE_INDEX)


def stack_padded(tensors: Sequence[Tensor], fill_value: int) -> Tensor:
    max_shape = [max(sides) for sides in zip(*(x.shape for x in tensors))]
    batch = tensors[0].new_full((len(tensors), *max_shape), fill_value)
    for padded, x in zip(batch, tensors):
        padded[..., : x.shape[-2], : x.shape[-1]] = x
    return batch


@dataclass(eq=False)
class SegmentationDataset(torch.utils.data.Dataset):
    """Items are a normalized float image (3, H, W) and its int64 labels (H, W)."""

    samples: list[Sample]
    classes: list[str]  # the names of the labels that it returns
    resizer: Resizer
    lookup_table: np.ndarray | None = None  # from the masks' labels to those
    flip_count: int = 1  # item i is sample i // flip_count, flipped along FLIP_AXES[i % flip_count]
    resize_labels: bool = True  # if False, the labels are for the metric: uint8, at the image's original size
    is_encoded = False  # True where cached features replace the images

    def __len__(self) -> int:
        return len(self.samples) * self.flip_count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        labels = self.load_labels(index)
        return self.load_image(index), labels.long() if self.resize_labels else labels

    def get_sample(self, index: int) -> Sample:
        return self.samples[index // self.flip_count]

    def get_flip_axes(self, index: int) -> tuple[int, ...]:
        return FLIP_AXES[index % self.flip_count]

    def get_input_size(self, index: int) -> tuple[int, int]:
        """Return the resized image's (width, height)."""
        return self.resizer.compute_size(*self.get_sample(index).size)

    def load_image(self, index: int) -> Tensor:
        pixels = self.resizer.resize(self.get_sample(index).load_image(), self.get_input_size(index))
        return normalize_images(torch.from_numpy(np.flip(pixels, self.get_flip_axes(index)).copy()))

    def load_labels(self, index: int) -> Tensor:
        """Return uint8 (H, W)."""
        labels = np.flip(self.get_sample(index).load_labels(), self.get_flip_axes(index))
        if self.resize_labels:
            labels = resize_mask(labels, self.get_input_size(index))
        return torch.from_numpy(labels.copy() if self.lookup_table is None else self.lookup_table.take(labels))

    @staticmethod
    def collate(items: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor, list[tuple[int, ...]]]:
        """Like `collate_padded`, and also return each item's (H, W) before padding."""
        return *collate_padded(items), [tuple(labels.shape) for _, labels in items]


def select_classes(dataset: Dataset, samples: list[Sample], labels: list[int], size: int | None) -> SegmentationDataset:
    """Return `samples` with `labels[i]` renumbered to i, and any other class as background."""
    classes = [dataset.classes[label] for label in labels]
    return SegmentationDataset(samples, classes, Resizer(size), build_label_lookup_table(labels))


def build_dataset(
    name: str,
    root: str | Path,
    split: str = "train",
    fold: int | str | None = None,
    size: int | None = None,
    cache: str | Path = "cache",
    **options: Any,
) -> SegmentationDataset:
    """Return one checked split, with each image's long side resized to `size`. `options` are fields of Request.

    With a `fold`, "train" has the base classes alone, and "val" numbers the novel classes after them.
    """
    if split not in ("train", "val"):
        raise InputError(f"split must be 'train' or 'val', got {split!r}.")
    dataset = read_dataset(name, root, training=split == "train", **options)
    base, novel = split_classes(dataset, fold)
    check_dataset(dataset, cache, training=split == "train")
    if split == "train":
        return select_classes(dataset, dataset.train, base, size)
    return select_classes(dataset, dataset.val, base + novel, size)


# Few-shot episodes


class SupportSample(NamedTuple):
    sample: Sample
    label: int  # of the novel class that it supports
    rank: int  # 0 meets the protocol; 1 and 2 are fallbacks, for a class with too few of those

    def build_lookup_table(self, novel: list[int], first_label: int = 1) -> np.ndarray:
        """Map the novel classes to `first_label` onward. Keep its own, ignore the others, and zero all the rest."""
        lookup_table = build_label_lookup_table([0], ignored=novel)
        lookup_table[self.label] = first_label + novel.index(self.label)
        return lookup_table


class Episode(NamedTuple):
    supports: list[SupportSample]  # class by class
    queries: list[Sample]


def build_support_pools(
    dataset: Dataset, pixel_counts: ClassPixelCounts, novel: list[int], shots: int
) -> list[list[SupportSample]]:
    """Return, for each novel class, every validation image that shows it."""

    def compute_rank(counts: np.ndarray, label: int) -> int:
        if counts[label] >= MIN_SUPPORT_PIXELS and np.count_nonzero(counts[novel]) == 1:
            return 0
        return 1 if counts[label] >= MIN_FALLBACK_PIXELS else 2

    pools = []
    for label in novel:
        samples = [sample for sample in dataset.val if pixel_counts[sample][label]]
        if len(samples) < shots:
            name = dataset.classes[label]
            raise InputError(f"--shots {shots} is too many: {name} is in {len(samples)} validation images.")
        pools.append([SupportSample(sample, label, compute_rank(pixel_counts[sample], label)) for sample in samples])
    return pools


def sample_episodes(
    dataset: Dataset, pools: list[list[SupportSample]], shots: int, query_count: int | None, seed: int, run: int
) -> list[Episode]:
    """Draw one run's support sets, each with the next `query_count` images that are not in it. None draws one set."""
    rng = random.Random(f"{seed} {run}")
    all_queries = dataset.val
    if dataset.queries_per_run and len(all_queries) > dataset.queries_per_run:
        all_queries = random.Random(seed).sample(all_queries, dataset.queries_per_run)  # the same in every run
    # A set is drawn without regard to its queries, so any order is fair. In this one, a set's queries batch well.
    all_queries = sorted(all_queries, key=lambda sample: sample.size[0] / sample.size[1])

    def sample_episode(remaining: list[Sample], avoided: set[Sample]) -> Episode:
        def get_sort_key(support: SupportSample) -> tuple[bool, int, float]:
            return support.sample in avoided, support.rank, rng.random()

        supports = [support for pool in pools for support in sorted(pool, key=get_sort_key)[:shots]]
        digests = {dataset.get_image_digest(support.sample) for support in supports}  # excludes their copies too
        candidates = (sample for sample in remaining if dataset.get_image_digest(sample) not in digests)
        return Episode(supports, list(islice(candidates, query_count)))

    episodes = []
    remaining = list(all_queries)
    while remaining:
        episode = sample_episode(remaining, avoided=set())
        if not episode.queries:  # a rare class's best images are in every set, until a set avoids them
            episode = sample_episode(remaining, avoided=set(remaining))
        if not episode.queries:
            break
        episodes.append(episode)
        if query_count is None:
            break
        assigned = set(episode.queries)
        remaining = [sample for sample in remaining if sample not in assigned]
    if not episodes:
        raise InputError(f"--shots {shots} takes all {len(all_queries)} images as supports, and leaves no query.")
    return episodes


def build_episodes(
    name: str,
    root: str | Path,
    fold: int | str = 0,
    shots: int = 1,
    queries: int | None = 100,
    seed: int = 0,
    run: int = 0,
    size: int | None = None,
    cache: str | Path = "cache",
    **options: Any,
) -> list[tuple[torch.utils.data.Dataset, SegmentationDataset]]:
    """Return the (support set, query set) pairs of one run of gfss.py, labeled as `build_dataset`'s "val" is."""
    dataset = read_dataset(name, root, training=False, **options)
    base, novel = split_classes(dataset, fold)
    if not novel or shots < 1:
        raise InputError(f"episodes need a fold with novel classes and shots >= 1, got fold={fold}, shots={shots}.")
    pixel_counts = check_dataset(dataset, cache, training=False).class_pixel_counts
    pools = build_support_pools(dataset, pixel_counts, novel, shots)
    pairs: list[tuple[torch.utils.data.Dataset, SegmentationDataset]] = []
    for episode in sample_episodes(dataset, pools, shots, queries, seed, run):
        query_set = select_classes(dataset, episode.queries, base + novel, size)
        supports = [
            replace(query_set, samples=[support.sample], lookup_table=support.build_lookup_table(novel, len(base)))
            for support in episode.supports
        ]
        pairs.append((torch.utils.data.ConcatDataset(supports), query_set))
    return pairs
