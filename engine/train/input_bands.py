"""Giving an encoder that trains all the bands of a dataset's images."""

import math

from models.segmenter.checkpoint import read_checkpoint
from models.segmenter.files import ALL_BANDS, InputError
from models.segmenter.images import get_only_page, import_tiff, is_plain_image
from models.segmenter.network import EncoderDecoder

from .. import distributed
from ..files import abbreviate_list
from ..output_directory import OutputDirectory
from ..samples import Sample

MAX_MEASURED_IMAGES = 16


def count_sample_bands(sample: Sample) -> int:
    """From the header alone. Any image but a TIFF with further bands counts as RGB."""
    path = sample.image_path
    if is_plain_image(path):
        return 3
    return import_tiff().count_data_bands(path, sample.page or get_only_page(path), sample.bands)


def measure_dataset_bands(train: list[Sample], val: list[Sample]) -> list[list[float]] | None:
    """Return the statistics of the training images' bands, or None if they have three at most."""
    if ALL_BANDS not in train[0].load_image().info:
        return None
    from models.segmenter.bands import compute_band_statistics  # RGB datasets never need it

    expected = count_sample_bands(train[0])
    others = [str(sample.image_path) for sample in (*train, *val) if count_sample_bands(sample) != expected]
    if others:
        raise InputError(f"{train[0].image_path} has {expected} bands, and these do not: {abbreviate_list(others)}.")
    step = math.ceil(len(train) / MAX_MEASURED_IMAGES)
    return compute_band_statistics(sample.load_image() for sample in train[::step])


def configure_input_bands(
    model: EncoderDecoder, train: list[Sample], val: list[Sample], output_directory: OutputDirectory | None
) -> None:
    """Call it before the optimizer is built. A resumed run keeps its bands, and so does an --init that has some."""
    is_trained = any(parameter.requires_grad for parameter in model.encoder.parameters())
    if model.band_statistics or not is_trained or not hasattr(model.encoder, "adapt_in_channels"):
        return
    statistics = measure_dataset_bands(train, val)
    if statistics and output_directory and (output_directory.path / "last.pt").exists():
        statistics = read_checkpoint(output_directory.path / "last.pt")["preprocessing"]["band_statistics"]
    model.set_band_statistics(distributed.broadcast_object(statistics))
    if model.band_count:
        print(f"The encoder takes all {model.band_count} bands.")
