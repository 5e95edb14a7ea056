"""Scientific TIFFs: stacks, channels, masks and no-data, against what tifffile and GDAL wrote."""

import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image

import data
from engine.labels.formats import read_split_directories
from models.segmenter.files import VALID_PIXELS
from models.segmenter.images import list_pages, read_image, read_image_size
from models.segmenter.inputs import convert_to_image
from models.segmenter.mask_conventions import convert_masks_to_labels
from models.segmenter.tiff import copy_frame
from tests.helpers import write_files, write_geotiff

PATH = Path("a.tif")
RNG = np.random.default_rng(0)
RGB = RNG.integers(0, 256, (48, 64, 3), np.uint8)
LABELS = np.pad(np.ones((20, 30), np.uint8), ((10, 18), (20, 14)))
IS_VALID = np.add(*np.mgrid[:48, :64]) < 90


def read_frames(**options):
    return [np.array(read_image(PATH, page, **options)) for page in list_pages(PATH)]


def make_stack(dtype):
    """One frame with an object, among 300 that hold only noise, so that the object is 0.07% of the stack."""
    frames = RNG.normal(900, 20, (301, 48, 64))
    frames[1] += 2500.0 * LABELS
    return frames.astype(dtype)


@pytest.mark.parametrize("dtype", ["u2", "f4"])
@pytest.mark.parametrize("layout", ["plain", "imagej", "one header", "page by page"])
def test_stack_has_one_contrast_range(dtype, layout):
    stack = make_stack(dtype)
    if layout == "page by page":
        with tifffile.TiffWriter(PATH) as tiff:
            for frame in stack:
                tiff.write(frame)
    else:
        options = {"imagej": True, "metadata": {"axes": "TYX"}, "truncate": layout == "one header"}
        tifffile.imwrite(PATH, stack, **({"metadata": None} if layout == "plain" else options))
    assert list_pages(PATH) == list(range(301)) and read_image_size(PATH, 300) == (64, 48)
    noise, with_object = (np.array(read_image(PATH, page))[..., 0] for page in (300, 1))
    assert noise.max() < 25 and np.array_equal(with_object > 128, LABELS)
    Path("copy.tif").write_bytes(copy_frame(PATH, 300))
    assert np.array_equal(np.array(read_image(Path("copy.tif")))[..., 0], noise)


@pytest.mark.parametrize("byteorder", "<>")
def test_8_bit_stack_with_one_header_has_all_its_frames(byteorder):
    frames = RGB.transpose(2, 0, 1)
    tifffile.imwrite(PATH, frames, imagej=True, truncate=True, byteorder=byteorder, metadata={"axes": "ZYX"})
    assert np.array_equal(np.array(read_frames())[..., 0], frames)


@pytest.mark.parametrize(("kind", "axes"), [("imagej", "TCYX"), ("ome", "TCYX"), ("ome", "CTYX")])
def test_channel_pages_are_the_bands_of_one_frame(kind, axes):
    frames = np.stack([RGB, RGB[::-1]])
    stored = frames.transpose(["TYXC".index(axis) for axis in axes])
    tifffile.imwrite(PATH, stored, photometric="minisblack", metadata={"axes": axes}, **{kind: True})
    assert np.array_equal(read_frames(), frames)
    assert np.array_equal(read_frames(bands=(3, 1, 2)), frames[..., [2, 0, 1]])
    Path("copy.tif").write_bytes(copy_frame(PATH, list_pages(PATH)[1]))
    assert np.array_equal(read_image(Path("copy.tif")), frames[1])


def test_both_of_two_bands_are_used_but_alpha_is_not():
    write_geotiff(PATH, RGB[..., :2])
    assert np.array_equal(read_image(PATH), RGB[..., [0, 1, 0]])
    tifffile.imwrite(PATH, RGB[..., :2] * np.uint16(257), photometric="minisblack", extrasamples=["unassalpha"])
    assert np.abs(np.array(read_image(PATH), int) - RGB[..., :1]).max() <= 2


@pytest.mark.parametrize("mode", ["1", "P", "CMYK", "RGBA"])
def test_pages_of_other_color_modes_look_as_in_pillow(mode):
    frames = [Image.fromarray(pixels).convert(mode) for pixels in (RGB, RGB[::-1])]
    frames[0].save(PATH, save_all=True, append_images=frames[1:])
    assert np.array_equal(read_frames(), [frame.convert("RGB") for frame in frames])


@pytest.mark.parametrize("dtype", ["i2", "i4", "f4"])
def test_compressed_big_endian_tiff_equals_its_little_endian_copy(dtype):
    values = (RGB[..., 0].astype(int) * 7 - 500).astype(dtype)
    tifffile.imwrite("little.tif", values, compression="zlib")
    tifffile.imwrite(PATH, values, compression="zlib", byteorder=">")
    for image in (PATH, Image.open(PATH)):
        assert np.array_equal(convert_to_image(image), read_image(Path("little.tif")))


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("lossless", [False, True])
def test_webp_geotiff_reads_as_in_gdal(tiled, lossless):
    write_geotiff(PATH, RGB, compress="webp", webp_lossless=lossless, tiled=tiled)
    with rasterio.open(PATH) as raster:
        assert np.abs(np.array(read_image(PATH), int) - raster.read().transpose(1, 2, 0)).max() <= 1


@pytest.mark.parametrize("kind", ["zero", "negative", "nan", "alpha", "mask"])
def test_geotiffs_no_data_pixels_are_marked(kind):
    pixels = RGB.clip(1)
    if kind == "alpha":
        write_geotiff(PATH, np.dstack([pixels, np.uint8(255) * IS_VALID]), photometric="rgb", alpha="yes")
    elif kind == "mask":
        write_geotiff(PATH, pixels)
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.open(PATH, "r+") as raster:
            raster.write_mask(IS_VALID)
    else:
        no_data = {"zero": np.uint8(0), "negative": np.int16(-9999), "nan": np.float32("nan")}[kind]
        pixels = np.where(IS_VALID[..., None], pixels, no_data)
        pixels[0, 0, 0] = no_data  # one band alone is a dark color
        write_geotiff(PATH, pixels, nodata=no_data)
    assert np.array_equal(read_image(PATH).info[VALID_PIXELS], IS_VALID)


def read_labeled_mask(names):
    write_files({"images/a.png": Image.fromarray(RGB), "classes.txt": "\n".join(names)})
    Path("set/masks").mkdir()
    PATH.rename("set/masks/a.tif")
    [[sample]] = read_split_directories([Path("set")]).samples
    return sample.load_labels()


@pytest.mark.parametrize("values", [LABELS * 255, LABELS > 0, LABELS])
def test_white_is_zero_mask_is_read_by_its_stored_values(values):
    tifffile.imwrite(PATH, values, photometric="miniswhite")
    assert np.array_equal(convert_masks_to_labels([Image.open(PATH)], ["object"])[0], LABELS)
    assert np.array_equal(read_labeled_mask(["background", "object"]), LABELS)


@pytest.mark.parametrize("dtype", ["i1", "u4", "i8", "u8", "f8"])
def test_mask_of_any_number_type(dtype):
    tifffile.imwrite(PATH, (2 * LABELS).astype(dtype))
    assert np.array_equal(read_labeled_mask(["background", "a", "b"]), 2 * LABELS)


@pytest.mark.parametrize("no_data", [np.uint16(9999), np.int16(-9999), np.uint8(100), np.float32("nan")])
@pytest.mark.parametrize("object_value", [1, 255])
def test_masks_no_data_value_is_ignored(no_data, object_value):
    write_geotiff(PATH, np.where(IS_VALID, object_value * LABELS, no_data)[..., None], nodata=no_data)
    assert np.array_equal(read_labeled_mask(["background", "object"]), np.where(IS_VALID, LABELS, 255))


def test_without_the_tools_only_a_plain_tiff_opens(monkeypatch):
    Image.fromarray(RGB).save("plain.tif", compression="tiff_lzw")
    tifffile.imwrite("deep.tif", RGB[..., 0].astype("u2"))
    tifffile.imwrite("stack.tif", RGB.transpose(2, 0, 1), imagej=True, truncate=True, metadata={"axes": "ZYX"})
    write_geotiff("map.tif", RGB)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(ImportError, match="rasterio"):
        read_image(Path("map.tif"))
    monkeypatch.setitem(sys.modules, "tifffile", None)
    assert np.array_equal(read_image(Path("plain.tif")), RGB)
    for name in ("deep.tif", "stack.tif", "map.tif"):
        with pytest.raises(ImportError, match="tifffile"):
            read_image(Path(name))


def test_dataset_reads_the_requested_bands(capsys):
    for split in ("train", "val"):
        write_files({f"{split}/masks/a.png": Image.fromarray(LABELS), "classes.txt": "background\nobject"})
        Path("set", split, "images").mkdir()
        write_geotiff(f"set/{split}/images/a.tif", np.dstack([0 * RGB[..., :2], RGB]))
    [sample] = data.read_dataset("folder", "set", bands=(3, 4, 5)).train
    assert np.array_equal(sample.load_image(), RGB) and "5 bands. 3,4,5 serve" in capsys.readouterr().out
    assert sample.file_digest != data.read_dataset("folder", "set").train[0].file_digest  # which keys the cache
