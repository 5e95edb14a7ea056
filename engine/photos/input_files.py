"""The image files that a user names on the command line, and the names of their outputs."""

import os
from collections import Counter
from pathlib import Path

from models.segmenter.class_names import casefold_path
from models.segmenter.files import InputError
from models.segmenter.images import list_pages

from ..files import PREDICT_OUTPUTS, abbreviate_list, is_image, iterate_files
from ..labels.formats import is_mask
from .journal import find_common_directory

LABEL_SUFFIXES = (".json", ".txt", ".csv")  # these are expected among images, and are skipped silently


def list_images_under(root: Path) -> list[str]:
    """Return the image files under `root`, without the masks of labeled directories."""
    images = []
    others = []
    for path in iterate_files(root):
        if not is_image(path):
            others.append(path)
        elif not is_mask(path, root):
            images.append(str(path))
    others = [path for path in others if path.suffix.lower() not in LABEL_SUFFIXES]
    if others:
        print(f"{len(others)} files are of no known image type, and are skipped: {abbreviate_list(others)}")
    return images


class InputFiles:
    """The files that `inputs` name or contain. Their paths are strings, which take less memory than Paths."""

    def __init__(self, inputs: list[str]) -> None:
        missing = [name for name in inputs if not os.path.exists(name)]
        if missing:
            raise FileNotFoundError(f"there is no file or directory {', '.join(missing)}.")
        input_paths = [Path(os.path.abspath(name)) for name in inputs]
        paths = []
        for path in input_paths:
            paths += list_images_under(path) if path.is_dir() else [str(path)]
        if not paths:
            raise FileNotFoundError(f"there are no images in {', '.join(inputs)}.")
        self.paths = list(dict.fromkeys(paths))
        root = find_common_directory(path if path.is_dir() else path.parent for path in input_paths)
        if not root:
            raise InputError(f"the inputs {', '.join(inputs)} are on several drives. Give each drive its own command.")
        self.root = root
        stems = Counter(casefold_path(os.path.splitext(path)[0]) for path in self.paths)
        self.shared_stems = {stem for stem, count in stems.items() if count > 1}

    def check_outside(self, output_directory: Path) -> None:
        outputs = tuple(os.path.join(output_directory.resolve(), name, "") for name in PREDICT_OUTPUTS)
        for path in self.paths:
            if os.path.join(os.path.realpath(path), "").startswith(outputs):
                raise InputError(
                    f"{path} is an input, and could be overwritten in {output_directory}. Choose another --out."
                )

    def list_output_names(self, path: Path) -> list[str]:
        """Return an image's candidate output names, best first. It keeps its suffix if another image has its stem."""
        name = path.relative_to(self.root).as_posix()
        if casefold_path(os.path.splitext(path)[0]) in self.shared_stems:
            return [name]
        return [os.path.splitext(name)[0], name]


def list_page_names(path: Path, names: list[str]) -> dict[int, list[str]]:
    """Return each page's candidate output names, by page id."""
    page_ids = list_pages(path)
    if len(page_ids) == 1:
        return {page_ids[0]: names}
    return {page: [f"{name}-page{number:03}" for name in names] for number, page in enumerate(page_ids, 1)}
