"""COCO JSON, as Roboflow, CVAT, Label Studio and predict.py write it."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from models.segmenter import class_names
from models.segmenter.files import InputError, check_pixel_count
from models.segmenter.images import read_image_size

from ..files import abbreviate_list, image_files, read_json
from ..samples import Sample
from . import yolo
from .checksums import CHECKSUM_KEY, compute_annotations_checksum
from .class_lists import BACKGROUND, merge_categories, normalize_name
from .labelme import may_have_keys
from .pairing import ImageIndex, Labelled
from .rasterize import rasterize_objects, read_segmentation

SOURCE_FILE = "source_file"  # of a TIFF frame in predict.py's output, whose file_name is a PNG copy
REQUIRED_KEYS = ("images", "annotations", "categories")
PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError)
JsonObject = dict[str, Any]


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and all(isinstance(content.get(part), list) for part in REQUIRED_KEYS)


def list_json_files(source: Path) -> list[Path]:
    """`source` is the file, its directory, the parent of annotations/, or a split's directory in CVAT's images/."""
    paths = [source]
    if source.is_dir():
        paths = sorted([*source.glob("[!.]*.json"), *source.glob("annotations/[!.]*.json")])
        paths += [source.parent.parent / "annotations" / f"instances_{source.name}.json"]
    paths = [path for path in paths if path.suffix.lower() == ".json" and path.is_file()]
    instances = [path for path in paths if path.name.startswith("instances_")]  # excludes person_keypoints_*.json
    return instances or paths


def read_annotation_files(source: Path) -> dict[Path, JsonObject]:
    contents = ((path, read_json(path)) for path in list_json_files(source))
    coco_contents = {path: content for path, content in contents if is_coco(content)}
    if not coco_contents:
        raise InputError(
            f"{abbreviate_list(list_json_files(source))} is not complete COCO JSON: it lacks a list. Export it again."
        )
    return coco_contents


def is_coco_source(source: Path) -> bool:
    """A file that lacks a required key is parsed too, so that a truncated one is reported."""
    if yolo.is_yolo_source(source):  # then a JSON file beside its labels must have annotations to count
        contents = (read_json(path) for path in list_json_files(source) if may_have_keys(path, *REQUIRED_KEYS))
        return any(is_coco(x) and any(isinstance(entry, dict) for entry in x["annotations"]) for x in contents)
    return any(may_have_keys(path, *REQUIRED_KEYS) or is_coco(read_json(path)) for path in list_json_files(source))


def normalize_id(value: Any) -> int | str:
    """Return one key for an id that is written as 7, 7.0 or "7"."""
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.isdecimal() else text


def index_by_id(entries: Iterable[JsonObject], kind: str, path: Path) -> dict[Any, JsonObject]:
    entries_by_id: dict[Any, JsonObject] = {}
    for entry in entries:
        if entries_by_id.setdefault(normalize_id(entry["id"]), entry) != entry:
            raise InputError(f"{path} gives two {kind} the same id, {entry['id']}. Export it again.")
    return entries_by_id


def get_info(content: JsonObject) -> JsonObject:
    return content["info"] if isinstance(content.get("info"), dict) else {}


def get_category_names(content: JsonObject, path: Path) -> dict[Any, str]:
    """Return the names by id, without the supercategory that Roboflow adds for the project."""
    used = {normalize_id(annotation["category_id"]) for annotation in content["annotations"]}
    categories = index_by_id(content["categories"], "categories", path)

    def is_supercategory(category_id: Any) -> bool:
        others = (other for other_id, other in categories.items() if other_id != category_id)
        name = categories[category_id]["name"]
        return category_id not in used and any(other.get("supercategory") == name for other in others)

    in_order = sorted(categories, key=lambda category_id: (isinstance(category_id, str), category_id))
    return {
        category_id: normalize_name(categories[category_id]["name"])
        for category_id in in_order
        if not is_supercategory(category_id)
    }


def is_from_label_studio(content: JsonObject) -> bool:
    return get_info(content).get("contributor") == "Label Studio"


def lists_unopened_images(content: JsonObject) -> bool:
    """CVAT and Label Studio list every image of a project, including those that nobody has opened."""
    is_from_cvat = any("occluded" in (annotation.get("attributes") or {}) for annotation in content["annotations"])
    return is_from_cvat or is_from_label_studio(content)


def group_annotations_by_image(
    content: JsonObject, images: dict[Any, JsonObject], labels: dict[Any, int], path: Path
) -> JsonObject:
    by_image: dict[Any, list[JsonObject]] = defaultdict(list)
    boxes = []
    for annotation in content["annotations"]:
        image = normalize_id(annotation["image_id"])
        if image not in images or normalize_id(annotation["category_id"]) not in labels:
            raise InputError(
                f"annotation {annotation.get('id')} of {path} has an image or a category that it does not list."
            )
        if not annotation.get("segmentation") or annotation["segmentation"] == [[]]:
            boxes.append(images[image]["file_name"])
        by_image[image].append(annotation)
    if boxes:
        raise InputError(
            f"{path} has {len(boxes)} boxes without a segmentation, on {abbreviate_list(list(dict.fromkeys(boxes)))}. "
            "Draw polygons or masks, and export for segmentation."
        )
    return by_image


def read_labels(
    path: Path,
    image: JsonObject,
    annotations: list[JsonObject],
    labels: dict[Any, int],
    image_file: Path,
    may_be_transposed: bool,
    as_instance_ids: bool = False,
) -> np.ndarray:
    """Rasterize `annotations`. A crowd gets its class, since many tools set iscrowd on every RLE."""
    size = (image["width"], image["height"]) if image["width"] else read_image_size(image_file, image.get("page"))
    check_pixel_count(path, *size)
    scale = (1.0, 1.0)
    if may_be_transposed and read_image_size(image_file) == size[::-1]:  # Label Studio ignores EXIF in its sizes
        size = size[::-1]
        scale = (size[0] / size[1], size[1] / size[0])
    objects = []
    for annotation in annotations:
        try:
            object_runs = read_segmentation(annotation["segmentation"], size, scale)
        except PARSE_ERRORS as error:
            named = f"annotation {annotation.get('id')}, on {image['file_name']}"
            raise InputError(f"{path} has an invalid segmentation in {named} ({error}). Export it again") from error
        objects.append((object_runs, labels[normalize_id(annotation["category_id"])]))
    return rasterize_objects(objects, size, as_instance_ids)


def get_project_directory(path: Path) -> Path:
    return path.parent.parent if path.parent.name == "annotations" else path.parent


def find_image(file_name: str, path: Path, stated_directory: str, image_index: ImageIndex) -> Path:
    """Resolve `file_name` against the stated directory, the JSON file or images/, or else by a unique name."""
    written = PureWindowsPath(file_name)
    images = get_project_directory(path) / "images"
    directories = [path.parent / stated_directory, path.parent, images / path.stem.removeprefix("instances_"), images]
    for candidate in (directory / name for directory in directories for name in (file_name, written.as_posix())):
        if candidate.is_file():
            return candidate.resolve()
    return image_index.find_unique(written.name, path) or directories[0] / written.as_posix()


def build_samples(path: Path, content: JsonObject, labels: dict[Any, int], split: str) -> list[Sample]:
    images = index_by_id(content["images"], "images", path)
    annotations = group_annotations_by_image(content, images, labels, path)
    if lists_unopened_images(content) and len(annotations) < len(images):
        unopened_count = len(images) - len(annotations)
        print(f"{unopened_count} images in {path} have no annotation, and are excluded: they may not have been opened.")
        images = {image_id: image for image_id, image in images.items() if image_id in annotations}
    image_index = ImageIndex(get_project_directory(path))
    samples = []
    for image_id, image in images.items():
        name = image.get(SOURCE_FILE) or image["file_name"]
        image_file = find_image(name, path, get_info(content).get("image_folder", ""), image_index)
        read_objects = partial(
            read_labels,
            image=image | {side: max(0, int(float(image.get(side) or 0))) for side in ("width", "height")},
            annotations=annotations[image_id],
            labels=labels,
            image_file=image_file,
            may_be_transposed=is_from_label_studio(content),
        )
        page = int(image["page"]) if "page" in image else None
        checksum = image.get(CHECKSUM_KEY)
        is_prediction = checksum is not None and checksum == compute_annotations_checksum(annotations[image_id])
        sample_id = f"{split}/{name}" + (f"#{page}" if page else "")
        read_ids = partial(read_objects, as_instance_ids=True)
        samples.append(Sample(sample_id, image_file, path, read_objects, page, is_prediction, read_ids))
    return samples


def check_listed_once(samples: list[Sample], source: Path) -> None:
    first: dict[tuple[Path, int | None], Sample] = {}
    for sample in samples:
        other = first.setdefault((sample.image_path, sample.page), sample)
        if other is not sample:
            raise InputError(
                f"{sample.image_path} is listed in {other.mask_path} and again in {sample.mask_path}. Keep one."
            )
    unlisted = {image_file.resolve() for image_file in image_files(source)} - {
        sample.image_path.resolve() for sample in samples
    }
    if unlisted:
        print(f"{len(unlisted)} images in {source} have no COCO labels, and are excluded.")


def read_coco(sources: list[Path], ignore_value: int | None) -> Labelled:
    """`ignore_value` is the id of a category to ignore."""
    classes = [BACKGROUND]
    splits = []
    for source in sources:
        samples = []
        for path, content in read_annotation_files(source).items():
            try:
                names = get_category_names(content, path)
                background = get_info(content).get("background")  # predict.py's: then every category is a class
                if background and len(classes) == 1:
                    classes = class_names.deduplicate([background, *names.values()])
                classes, labels = merge_categories(classes, names, ignore_value, path)
                samples += build_samples(path, content, labels, source.name)
            except InputError:
                raise
            except PARSE_ERRORS as error:
                raise InputError(f"{path} is not complete COCO JSON (at {error}). Export it again.") from error
        check_listed_once(samples, source)
        splits.append(samples)
    return Labelled("COCO JSON", classes, splits)
