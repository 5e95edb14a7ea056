"""Copying --support into label.py's directory, and merging its later corrections with the painted work."""

import numpy as np

from models.segmenter import class_names
from models.segmenter.files import compute_pixel_digest
from models.segmenter.masks import IGNORE_INDEX

from ..drawing import encode_image
from ..samples import Sample
from .catalog import Entry, encode_lossless_copy
from .classes import UNPAINTED, ClassTable
from .workspace import DEFAULT_CLASSES, IMPORTED, Workspace


def match_classes(workspace: Workspace, names: list[str]) -> tuple[ClassTable, dict[str, int]]:
    """Return the table with any of `names` that it lacks, and each name's class id, which a rename does not change."""
    table = workspace.table
    if table.names == DEFAULT_CLASSES and not workspace.list_painted():
        table = ClassTable(table.classes[:1])
    class_ids = {}
    for name in names:
        class_id = workspace.support_ids.get(class_names.casefold_name(name), UNPAINTED)
        if not table.find_class(class_id):
            if not class_names.contains(table.names, name):
                table = table.add_class(table.draw_free_id(), name)
            class_id = table.ids[class_names.index(table.names, name)]
        class_ids[class_names.casefold_name(name)] = class_id
    return table, class_ids


def encode_sample_copy(sample: Sample) -> tuple[str, bytes]:
    if sample.image_path.suffix.lower() == ".json":  # labelme embeds the image
        return ".png", encode_image(sample.load_image(), "PNG")
    return encode_lossless_copy(sample.image_path, sample.page)


def import_supports(workspace: Workspace, classes: list[str], samples: list[Sample]) -> None:
    """Take each pixel that --support has changed since the last import, unless it has also been painted since."""
    catalog = workspace.catalog
    table, ids_by_name = match_classes(workspace, classes[1:])
    lookup_table = np.full(IGNORE_INDEX + 1, UNPAINTED, np.uint16)
    lookup_table[: len(classes)] = [table.ids[0], *ids_by_name.values()]
    painted = {catalog.get_digest(entry): entry for entry in workspace.list_painted()}
    listed = {(entry.source[0].resolve(), entry.source[1]): entry for entry in catalog.entries if entry.source}
    unmasked = {catalog.get_digest(x): x for x in catalog.entries if x.has_copy() and x not in painted.values()}

    def write(entry: Entry, sample: Sample, class_ids: np.ndarray, imported: np.ndarray) -> None:
        workspace.support_ids |= ids_by_name
        if workspace.table != table:
            workspace.write_classes(table)
        is_prediction = sample.is_prediction and np.array_equal(class_ids, imported)
        workspace.write_class_ids(entry, class_ids, is_prediction, imported, encode_sample_copy(sample))

    for sample in samples:
        digest = compute_pixel_digest(sample.load_image(catalog.bands))
        given = lookup_table[sample.load_labels()]
        entry = painted.get(digest)
        if not entry:
            entry = listed.get((sample.image_path.resolve(), sample.page or 0)) or unmasked.get(digest)
            if not entry:
                entry = Entry(catalog.reserve_name(sample.image_path.stem))
                catalog.entries.insert(len(workspace.list_painted()), entry)
            write(entry, sample, given, given)
            continue

        current = workspace.read_class_ids(entry)
        imported = workspace.read_hidden_mask(IMPORTED, entry)
        is_conflict = current != given
        if imported is not None:
            is_conflict &= (given != imported) & (current != imported)
            is_taken = (given != imported) & ~is_conflict
            if is_taken.any():
                write(entry, sample, np.where(is_taken, given, current), np.where(is_taken, given, imported))
        elif not is_conflict.any():  # without a record, either side may have made a difference
            write(entry, sample, given, given)
        if is_conflict.any():
            mask_path = workspace.get_mask_path(entry)
            print(
                f"{sample.mask_path} conflicts with the painted {mask_path} in {is_conflict.sum():,} pixels, "
                "which stay as painted. Delete the second file to take the first."
            )
