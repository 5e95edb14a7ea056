import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from engine import cli
from models.segmenter.images import list_pages, read_image, read_image_size
from models.segmenter.inputs import convert_to_image
from tests.helpers import write_files

RGB = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
GREY = RGB[..., 0]


def add_outliers(values, where, value):
    values = values.copy()
    values[where] = value
    return values


DEEP = {
    "narrow": 30_000 + GREY.astype("u2"),
    "full": GREY * np.uint16(257),
    "hot pixel": add_outliers(GREY.astype("u2"), (19, 3), 65_535),
    "signed": GREY.astype("i2") - 1000,
    "signed bytes": (GREY.astype("i2") - 128).astype("i1"),
    "no data": add_outliers(GREY.astype("i2"), slice(20), -9999),
    "no data at zero, and a hot pixel": add_outliers(
        add_outliers(500 + GREY.astype("u2"), slice(20), 0), (19, 3), 60_000
    ),
    "float": add_outliers(GREY / np.float32(1e4), slice(20), -3.4e38),
    "double": add_outliers(GREY - 0.5, slice(20), np.nan),
    "12-bit colour": RGB.astype("u2") * 16,
    "float colour": RGB / np.float32(255),
}


@pytest.mark.parametrize("kind", DEEP)
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_16_bit_tiffs_get_full_contrast(kind, compression):
    tifffile.imwrite(
        "a.tif", DEEP[kind], compression=compression, photometric="rgb" if "colour" in kind else "minisblack"
    )
    expected = RGB if "colour" in kind else GREY[..., None]
    assert np.abs(np.array(read_image(Path("a.tif")), int) - expected)[20:].max() <= 2


@pytest.mark.parametrize("name", ["a.png", "a.ppm", "a.tif"])
def test_16_bit_color_keeps_low_bits_in_files_and_pil_images(name):
    cv2.imwrite(name, 1000 + RGB[..., ::-1].astype("u2"))
    for image in (name, *[Image.open(name)] * 2):
        assert np.abs(np.array(convert_to_image(image), int) - RGB).max() <= 2


def test_planar_rotated_tiff_is_read_upright():
    stored = np.rot90(RGB).astype("u2").transpose(2, 0, 1)
    tifffile.imwrite("a.tif", stored, photometric="rgb", planarconfig="separate", extratags=[(274, "H", 1, 6)])
    assert np.abs(np.array(read_image(Path("a.tif")), int) - RGB).max() <= 2


def test_16_bit_image_with_few_levels_is_not_clipped():
    Image.fromarray(np.array([[100, 200, 300, 600]], "u2")).save("a.png")
    assert np.array(read_image(Path("a.png")))[0, :, 0].tolist() == [0, 51, 102, 255]


def test_8_bit_images_of_any_mode_stay_as_they_are():
    image = Image.fromarray(RGB)
    for path in write_files(
        {"a.png": image.convert("RGBA"), "b.tiff": image.convert("CMYK"), "c.ppm": image}
    ).iterdir():
        assert np.array_equal(read_image(path), RGB)


def test_thumbnail_is_not_a_page_and_stack_needs_a_page_index():
    with tifffile.TiffWriter("a.tif") as tiff:
        tiff.write(RGB), tiff.write(RGB[::4, ::4], subfiletype=1)
    assert np.array_equal(read_image(Path("a.tif")), RGB)
    tifffile.imwrite("a.tif", RGB[::-1], append=True)
    assert list_pages(Path("a.tif")) == [0, 2]
    Image.fromarray(RGB).save("a.gif", save_all=True, append_images=[Image.fromarray(RGB[::-1])])
    for name, message in (("a.tif", "has 2 pages"), ("a.gif", "an animation")):
        with pytest.raises(OSError, match=message):
            read_image(Path(name))


def test_missing_package_is_a_one_line_error(monkeypatch):
    tifffile.imwrite("a.tif", DEEP["12-bit colour"])
    monkeypatch.setitem(sys.modules, "tifffile", None)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # run_main changes it
    with pytest.raises(SystemExit, match=r"^error: .*tifffile.*requirements-tools.txt$"):
        cli.run_main(lambda: read_image(Path("a.tif")))


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("values", [RGB, RGB.astype("u2"), RGB.astype("f4")])
def test_tiffs_size_is_that_of_its_upright_page(monkeypatch, values, orientation):
    with tifffile.TiffWriter("a.tif") as tiff:
        for page in (values[:9], values):
            tiff.write(page, photometric="rgb", extratags=[(274, "H", 1, orientation)])
    expected = read_image(Path("a.tif"), 1).size
    monkeypatch.setattr("models.segmenter.images.read_image", lambda *_: pytest.fail("it was decoded"))
    assert read_image_size(Path("a.tif"), 1) == expected == ((80, 60) if orientation == 1 else (60, 80))
