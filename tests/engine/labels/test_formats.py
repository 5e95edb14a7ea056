import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter

import data
from engine.checks import check_masks
from engine.files import read_json
from engine.labels.formats import read_separate_directories, read_split_directories
from models.segmenter.images import read_image, read_image_size
from models.segmenter.masks import build_palette_image
from tests.helpers import ROOT, encode_png_header, write_files

LABELS = np.zeros((60, 80), np.uint8)


LABELS[10:40, 5:35], LABELS[20:50, 45:75] = 1, 2


PHOTO = Image.fromarray(np.array([[90, 90, 90], [250, 40, 40], [40, 40, 250]], np.uint8)[LABELS])


STROKES = np.zeros_like(LABELS)
STROKES[2, :9], STROKES[20, 10:19], STROKES[30, 50:59] = 1, 2, 3


WHITE = Image.fromarray(np.uint8(255) * (LABELS == 1))


RECTANGLES = [("cat", "rectangle", [[34, 39], [5, 10]]), ("dog", "polygon", [[45, 20], [74, 20], [74, 49], [45, 49]])]


def read_directory(files, void=None):
    form, classes, [samples], _ = read_split_directories([write_files(files)], void)
    check_masks(samples, classes)
    return form, classes, [sample.load_labels() for sample in samples]


def build_plain(*masks, classes="background\ncat\ndog", suffix="png"):
    files = {f"images/{i}.jpg": PHOTO for i in range(len(masks))} | {
        f"masks/{i}.{suffix}": x for i, x in enumerate(masks)
    }
    return files | ({"classes.txt": classes} if classes else {})


def colorize(*colors):
    return Image.fromarray(np.array(colors, np.uint8)[LABELS])


def build_labelme(shapes, **more):
    shapes = [{"label": label, "shape_type": kind, "points": points} for label, kind, points in shapes]
    return json.dumps({"shapes": shapes, "imagePath": "a.jpg", "imageWidth": 80, "imageHeight": 60} | more)


def encode_image(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def build_cvat(mask):
    colors = "# label:color_rgb:parts:actions\r\ncat:250,50,83::\r\nbackground:0,0,0::\r\ndog:51,221,255::\r\n"
    return {"labelmap.txt": colors, "JPEGImages/sub/a.jpg": PHOTO, "SegmentationClass/sub/a.png": mask}


CVAT_MASK = colorize((0, 0, 0), (250, 50, 83), (51, 221, 255))


FORMS = {
    "mixed depths": build_plain(
        build_palette_image(LABELS), Image.fromarray(LABELS), Image.fromarray(LABELS.astype("u2"))
    ),
    "ids in RGB": build_plain(Image.fromarray(LABELS).convert("RGB")),
    "VOC's colours": build_plain(
        build_palette_image(LABELS).convert("RGB"), build_palette_image(LABELS).convert("RGBA")
    ),
    "untidy list": build_plain(Image.fromarray(LABELS), classes="\ufeffbackground \r\n\r\n  cat\r\ndog\r\n\r\n"),
    "litter": build_plain(Image.fromarray(LABELS))
    | dict.fromkeys(["images/._0.jpg", "images/Thumbs.db", ".DS_Store"], "x"),
    "label map": build_plain(CVAT_MASK, classes=None) | {"labelmap.txt": "cat:250,50,83\ndog: 51, 221, 255"},
    "CVAT": build_cvat(CVAT_MASK),
    "CVAT with a palette": build_cvat(CVAT_MASK.quantize(3)),
    "labelme": {"a.json": build_labelme(RECTANGLES), "a.jpg": PHOTO, "unlabelled.jpg": PHOTO, "other.json": "[1]"},
    "labelme, renamed": {"b.json": build_labelme(RECTANGLES, imagePath="C:\\old\\a.jpg"), "b.JPG": PHOTO},
    "labelme, photos apart": {
        "a.json": build_labelme(RECTANGLES, imagePath="..\\photos\\a.jpg"),
        "../photos/a.jpg": PHOTO,
    },
    "labelme, photo inside": {"a.json": build_labelme(RECTANGLES, imageData=encode_image(PHOTO))},
    "Roboflow": {
        "_classes.csv": "Pixel Value, Class\n0, background\n1, cat\n2, dog",
        "a_jpg.rf.1.jpg": PHOTO,
        "a_jpg.rf.1_mask.png": Image.fromarray(LABELS),
    },
}


RED_AND_BLUE = [(0, 0, 0), (200, 40, 40), (40, 80, 220)]
RED_AND_BLUE_MAP = {"labelmap.txt": "background:0,0,0\ncat:200,40,40\ndog:40,80,220"}
IDS = Image.fromarray(LABELS)


def build_indexed(order, colors=RED_AND_BLUE, labels=LABELS):
    """A palette mask in which label i has the index order[i]."""
    mask = Image.fromarray(np.uint8(order)[labels])
    mask.putpalette(np.uint8(colors)[np.argsort(order)].tobytes())
    return mask


def build_gray_levels(*values, dtype="u1"):
    return Image.fromarray(np.array(values, dtype)[LABELS])


FORMS |= {
    "palettes in any order": build_plain(build_indexed([0, 1, 2]), build_indexed([2, 0, 1]), IDS, classes=None)
    | RED_AND_BLUE_MAP,
    "a palette of the user's": build_plain(build_indexed([0, 1, 2]), IDS, IDS.convert("P")),
    "greys of a label map": build_plain(build_gray_levels(2, 0, 1), classes=None)
    | {"labelmap.txt": "background:2,2,2\ncat:0,0,0\ndog:1,1,1"},
    "ranked greys": build_plain(build_gray_levels(0, 127, 255), build_gray_levels(0, 127, 255).convert("RGB")),
    "ranked greys in a GIF": build_plain(build_gray_levels(0, 100, 200), suffix="gif"),
    "ranked in 16 bits": build_plain(build_gray_levels(0, 32768, 65535, dtype="u2")),
    "ids as floats": {"images/a.jpg": PHOTO, "masks/a.tif": b"", "classes.txt": "background\ncat\ndog"},
    "wholly transparent": build_plain(colorize(*[(*x, 0) for x in RED_AND_BLUE]), classes=None) | RED_AND_BLUE_MAP,
    "transparent ground": build_plain(colorize((255, 255, 255, 0), (200, 40, 40, 99), (40, 80, 220, 255)), classes=None)
    | RED_AND_BLUE_MAP,
    "suffixes and subfolders": {
        "images/x/a_1.ppm": PHOTO,
        "masks/x/a_1-label.png": IDS,
        "images/a.jpg": PHOTO,
        "masks/a-label.png": IDS,
        "classes.txt": "background\ncat\ndog",
    },
    "labelme's list": build_plain(IDS, classes="__ignore__\n_background_\ncat\ndog"),
    "labelme's VOC export": {
        "class_names.txt": "_background_\ncat\ndog",
        "JPEGImages/a.jpg": PHOTO,
        "SegmentationClass/a.png": build_palette_image(LABELS),
    },
    "labelme, in a subfolder": {"day/a.json": build_labelme(RECTANGLES), "day/a.jpg": PHOTO},
    "labelme, two spellings": {
        "a.json": build_labelme([*RECTANGLES, RECTANGLES[0], ("CAT", *RECTANGLES[0][1:])]),
        "a.jpg": PHOTO,
    },
    "CVAT, with an empty frame": build_cvat(CVAT_MASK) | {"JPEGImages/b.jpg": PHOTO},
}
build_gray_levels(0, 1, 2, dtype="f4").save(FLOATS := io.BytesIO(), "TIFF")
FORMS["ids as floats"]["masks/a.tif"] = FLOATS.getvalue()
FORMS["Roboflow, through a spreadsheet"] = FORMS["Roboflow"] | {
    "_classes.csv": "Pixel Value; Class;Note\r\n0; background;\r\n2; dog;ok\r\n1; cat;ok\r\n;;\r\n"
}


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_labels_to_supports_and_training(form):
    _, classes, masks = read_directory(FORMS[form])
    assert classes == ["background", "cat", "dog"]
    assert masks and all(np.array_equal(mask, LABELS) for mask in masks)
    for split in ("train", "valid"):
        write_files(FORMS[form], f"root/{split}")
    dataset = data.read_dataset("folder", "root")
    assert dataset.classes == classes
    assert np.array_equal(dataset.val[0].load_labels(), LABELS)


def test_both_training_scripts_read_labelme_whose_splits_show_different_classes(run_train_base, run_ssformer):
    for split, shapes in (("train", RECTANGLES), ("val", RECTANGLES[1:])):
        files = {"json": build_labelme(shapes), "jpg": PHOTO.rotate(len(shapes))}
        write_files(
            {f"{name}.{suffix}": content for name in "ab" for suffix, content in files.items()}, f"root/{split}"
        )
    assert data.read_dataset("folder", "root").val[0].load_labels().max() == 2
    for results in (run_train_base("--data folder --root root --fold none"), run_ssformer("--data folder --root root")):
        assert list(results["iou"]) == ["background", "cat", "dog"]


@pytest.mark.parametrize("classes", [None, "cat", "ground\ncat"])
@pytest.mark.parametrize(
    ("mask", "suffix"),
    [
        *((WHITE.convert(mode), "png") for mode in ("1", "L", "RGB", "P")),
        (WHITE, "jpg"),
        (WHITE.convert("RGB"), "jpg"),
        (WHITE.filter(ImageFilter.GaussianBlur(1.5)), "png"),
        (Image.merge("LA", [Image.new("L", WHITE.size, 255), WHITE]), "png"),
        (Image.fromarray(np.array(WHITE) * np.uint16(257)), "png"),
    ],
)
def test_binary_mask_white_is_foreground(mask, suffix, classes):
    form, names, [labels, empty] = read_directory(
        build_plain(mask, Image.new("L", mask.size), classes=classes, suffix=suffix)
    )
    assert f'white is "{"cat" if classes else "object"}"' in form and len(names) == 2
    assert np.count_nonzero(labels != (LABELS == 1)) <= 12 and not empty.any()


def test_255_stays_ignored_in_class_id_masks():
    _, _, [void, _] = read_directory(build_plain(WHITE, Image.fromarray(LABELS % 2), classes="ground\ncat"))
    assert np.array_equal(void, WHITE)


def test_bright_palette_is_not_detected_as_binary():
    mask = Image.fromarray(np.array([0, 1, 255], np.uint8)[LABELS])
    mask.putpalette([0, 0, 0, 255, 255, 0] + [255] * 3 * 254)
    assert np.array_equal(read_directory(build_plain(mask, classes="ground\ncat"))[2][0], mask)


def test_labelme_circles_lines_masks_and_reserved_names():
    shapes = [("cat", "circle", [[20, 20], [26, 28]]), ("__ignore__", "linestrip", [[0, 55], [79, 55]])]
    content = json.loads(
        build_labelme([*shapes, ("_background_", "point", [[20, 20]]), ("dog", "mask", [[50, 5], [53, 7]])])
    )
    content["shapes"][-1]["mask"] = encode_image(Image.new("L", (4, 3), 1))
    _, classes, [labels] = read_directory({"a.json": json.dumps(content), "a.jpg": PHOTO})
    assert classes == ["background", "cat", "dog"]
    assert (labels[20, [9, 10, 20, 30, 31]].tolist(), labels[55, 3]) == ([0, 1, 0, 1, 0], 255)
    assert np.count_nonzero(labels == 2) == np.count_nonzero(labels[5:8, 50:54]) == 12


@pytest.mark.parametrize(("orientation", "turn"), [(3, 180), (6, 90), (8, 270)])
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_rotated_image_aligns_with_its_polygons(orientation, turn, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = write_files({"a.json": build_labelme(RECTANGLES, imageWidth=None)}) / f"a.{suffix}"
    PHOTO.rotate(turn, expand=True).save(path, exif=exif)
    assert read_image_size(path) == PHOTO.size
    assert np.abs(np.array(read_image(path), int) - PHOTO).mean() < 8
    assert np.array_equal(read_directory({})[2][0], LABELS)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (build_plain(colorize((0, 0, 0), (255, 0, 0), (1, 2, 3))), "0.png holds colors .* 255,0,0 1,2,3"),
        (build_cvat(colorize((0, 0, 0), (250, 50, 83), (9, 9, 0))), "not in its label map: 9,9,0"),
        (build_plain(Image.fromarray(LABELS * 4)), "0.png holds the label 8"),
        (build_plain(Image.fromarray(LABELS), classes="cat\ndog"), "leave out background"),
        (build_plain(Image.fromarray(LABELS % 2), classes="cat"), "background first"),
        (build_plain(colorize(0, 128, 255), classes="ground\ncat"), "holds the label 128"),
        (build_plain(Image.fromarray(LABELS), classes=None), "classes.txt is missing"),
        (build_plain(WHITE), "only 0 and 255"),
        (
            build_plain(WHITE.resize((8, 6)), WHITE, classes="cat") | {"images/9.jpg": PHOTO},
            "0.png is 8x6.*9.png is missing",
        ),
        (build_plain(encode_png_header(20_000, 20_000)), "past the limit of 250,000,000"),
        ({"a.json": build_labelme(RECTANGLES, imageWidth=10**8), "a.jpg": PHOTO}, "past the limit"),
        (
            {"a.json": build_labelme(RECTANGLES, imageWidth=60, imageHeight=80), "a.jpg": PHOTO},
            "is 60x80 and its image",
        ),
        ({"a.json": build_labelme(RECTANGLES)}, "a.jpg is missing"),
        ({"a.json": build_labelme(RECTANGLES)[:50]}, "a.json is not JSON"),
        ({"a.json": build_labelme([("cat", "cuboid", [[1, 1]])]), "a.jpg": PHOTO}, 'invalid "cat" shape'),
        ({"a.json": build_labelme([("cat", "polygon", [[1, 1], [np.nan, 5]])]), "a.jpg": PHOTO}, "not a number"),
        (FORMS["Roboflow"] | {"_classes.csv": "Pixel Value, Class\n0, a\n2, b"}, "each value from 0"),
        ({"labelmap.txt": "a:1,2,3", "SegmentationClass/a.png": WHITE}, "Save images"),
        (
            build_plain(build_indexed([0, 1, 2]), build_indexed([0, 2, 1])),
            "(?s)different (indices|colours).*labelmap.txt",
        ),
        (
            build_plain(build_indexed([0, 1, 2], labels=LABELS % 2), build_indexed([0, 2, 1], labels=LABELS & 2)),
            "index 1 different colors",
        ),
        (build_plain(build_indexed([1, 0, 2])), "black at index 1"),
        (build_plain(build_indexed([0, 2, 1], [(0, 0, 0), (128, 0, 0), (0, 128, 0)])), "VOC's color"),
        (
            build_plain(build_indexed([0, 1, 2], [(0, 0, 0), (200, 40, 40), (9, 200, 9)])) | RED_AND_BLUE_MAP,
            "label map: 9,200,9",
        ),
        (build_plain(build_gray_levels(0, 3, 5), classes="ground\ncat"), "holds the label 5"),
        (build_plain(build_gray_levels(0, 1, 254), classes="ground\ncat"), "--void 254"),
        (build_plain(build_gray_levels(0, 1, 65535, dtype="u2"), classes="ground\ncat"), "--void 65535"),
        (build_plain(colorize((0, 0, 0, 255), (9, 9, 9, 0), (9, 0, 0, 0))), "transparen"),
        (build_plain(IDS, classes="background\ncat\nCat"), '"Cat" twice'),
        (build_plain(IDS) | {"masks/0.gif": IDS}, "two masks"),
        (build_plain(IDS) | {"images/0.png": PHOTO}, "0.jpg or of .*0.png"),
        (
            build_cvat(CVAT_MASK) | {"labelmap.txt": "Background:250,50,83\nbackground:0,0,0"},
            '"Background", and "background"',
        ),
        (
            {"a.json": build_labelme(RECTANGLES, imagePath="C:\\a.png"), "a.jpg": PHOTO, "a.png": IDS},
            "a.jpg or .*a.png",
        ),
        ({"a.jpg": PHOTO}, "To make labels"),
        (build_plain(build_gray_levels(1, 2, 3)), "(?s)no 0 in any mask.*--void 0"),
        (build_plain(Image.fromarray(STROKES)), "--void 0"),
        (build_plain(Image.fromarray(STROKES), classes="unlabelled\nbackground\ncat\ndog"), "--void 0"),
        ({"json/a.json": build_labelme(RECTANGLES), "p/a.jpg": PHOTO, "q/a.jpg": PHOTO}, "may be .*p/a.jpg or"),
        ({"train/a.jpg": PHOTO}, r"one of its subdirectories \(train\)"),
    ],
)
def test_invalid_or_ambiguous_labels_are_reported(files, message, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)  # as cli.run sets it
    with pytest.raises((ValueError, OSError), match=message) as error:
        read_directory(files)
    assert len(str(error.value).splitlines()) <= 2


def test_1_bit_mask_is_read_by_its_label_map():
    files = build_plain(Image.fromarray(LABELS != 1), classes=None) | {
        "labelmap.txt": "background:255,255,255\ncat:0,0,0"
    }
    assert np.array_equal(read_directory(files)[2][0], LABELS == 1)


@pytest.mark.parametrize(("first", "count", "dtype"), [(1, 12, "u1"), (200, 48, "u1"), (254, 3, "u2")])
@pytest.mark.parametrize("classes", ["cell", "ground\ncell"])
def test_instance_ids_of_one_class(first, count, dtype, classes):
    ids = np.zeros(48, dtype)
    ids[:count] = range(first, first + count)
    ids = np.kron(ids.reshape(6, 8), np.pad(np.ones((8, 8), dtype), 1))
    form, _, [labels] = read_directory(build_plain(Image.fromarray(ids), classes=classes))
    assert 'each is "cell"' in form and np.array_equal(labels, ids > 0)


def test_disconnected_ids_are_not_detected_as_instances():
    ids = np.tile(np.arange(12, dtype="u1").reshape(3, 4), (2, 2)).repeat(10, 0).repeat(10, 1)
    with pytest.raises(ValueError, match="holds the label 11"):
        read_directory(build_plain(Image.fromarray(ids), classes="ground\ncell"))


@pytest.mark.parametrize(
    ("files", "void"),
    [
        (build_plain(build_gray_levels(0, 1, 254), classes="ground\ncat"), 254),
        (build_plain(build_gray_levels(0, 1, 65535, dtype="u2"), classes="ground\ncat"), 65535),
        (build_plain(build_gray_levels(0, 255, 128), classes="ground\ncat"), 128),
        *((FORMS[form], 2) for form in ("mixed depths", "VOC's colours", "CVAT", "Roboflow", "labelme")),
    ],
)
def test_void_flag_ignores_another_value(files, void):
    assert all(np.array_equal(labels, build_gray_levels(0, 1, 255)) for labels in read_directory(files, void)[2])


def test_excluded_files_are_reported(capsys):
    read_directory(build_cvat(CVAT_MASK) | {"JPEGImages/b.jpg": PHOTO, "SegmentationClass/typo.png": CVAT_MASK})
    printed = capsys.readouterr().out
    assert "typo.png" in printed and "1 images in" in printed


def test_labelme_follows_its_list_of_labels():
    _, classes, [labels] = read_directory(FORMS["labelme"] | {"labels.txt": "__ignore__\n_background_\nDog\nfox\ncat"})
    assert classes == ["background", "Dog", "fox", "cat"] and np.array_equal(labels, build_gray_levels(0, 3, 1))


def test_each_shape_is_drawn_as_labelme_draws_it():
    """The figure has a panel for each shape, made by shapes_to_label of labelme 7.9.1."""
    shapes = read_json(ROOT / "tests/stored/labelme_shapes.json")
    panels = np.array(Image.open(ROOT / "tests/stored/labelme_shapes.png")).reshape(-1, 60, 80)
    assert len({shape["shape_type"] for shape in shapes}) == 8
    for shape, expected in zip(shapes, panels, strict=True):
        [labels] = read_directory({"a.json": build_labelme([]).replace("[]", json.dumps([shape])), "a.jpg": PHOTO})[2]
        assert np.array_equal(labels, expected), shape


def test_splits_of_one_format_must_share_a_class_list():
    write_files(FORMS["CVAT"], "root/train"), write_files(FORMS["Roboflow"], "root/val")
    mixed = data.read_dataset("folder", "root")
    assert np.array_equal(mixed.train[0].load_labels(), mixed.val[0].load_labels())
    shutil.rmtree("root/val")
    write_files(FORMS["CVAT"] | {"labelmap.txt": "dog:1,1,1\ncat:2,2,2"}, "root/val")
    with pytest.raises(ValueError, match="different class lists"):
        data.read_dataset("folder", "root")


@pytest.mark.parametrize(
    ("listed", "classes", "labels"),
    [
        ("background cat dog", "background cat dog", [0, 1, 2]),
        ("cat Background dog", "Background cat dog", [1, 0, 2]),
        ("unlabelled cat dog background fox", "background cat dog fox", [1, 2, 0]),
        ("unlabelled cat dog fox", "unlabelled cat dog fox", [1, 2, 3]),
        ("cat dog fox", "background cat dog fox", [1, 2, 3]),
    ],
)
def test_one_based_labels_are_shifted(listed, classes, labels):
    form, actual, [mask] = read_directory(
        build_plain(Image.fromarray(STROKES), classes=listed.replace(" ", "\n")), void=0
    )
    assert "count from 1" in form and actual == classes.split()
    assert np.array_equal(mask, np.uint8([255, *labels])[STROKES])


def test_list_that_may_start_at_0_or_at_1_is_refused():
    with pytest.raises(ValueError, match="for 0 or for 1"):
        read_directory(build_plain(Image.fromarray(STROKES), classes="background\ncat\ndog\nfox"), void=0)


@pytest.mark.parametrize("name", ["__background__", "_Background_", "BACKGROUND"])
def test_background_shape_in_any_spelling_is_a_hole(name):
    _, classes, [mask] = read_directory(
        {"a.jpg": PHOTO, "a.json": build_labelme([*RECTANGLES, (name, *RECTANGLES[0][1:])])}
    )
    assert classes == ["background", "cat", "dog"] and np.array_equal(mask, LABELS & 2)


def test_lines_are_scribbles_if_one_labels_the_background(capsys):
    cat = ("cat", "line", [[10, 20], [30, 20]])
    _, _, [thin] = read_directory({"a.jpg": PHOTO, "a.json": build_labelme([cat])})
    _, _, [painted] = read_directory({"a.json": build_labelme([cat, ("background", "point", [[60, 8]])])})
    assert (thin[20, 20], thin[8, 60], thin[50, 5]) == (1, 0, 0)
    assert (painted[20, 20], painted[8, 60], painted[50, 5]) == (1, 0, 255)
    read_directory({"a.json": build_labelme(RECTANGLES[:1])})
    assert "boxes are taken as masks" in capsys.readouterr().out


@pytest.mark.parametrize("place", ["", "annotations"])
def test_labelme_files_in_a_label_directory_find_their_images(place):
    directory = write_files({"annotations/a.json": build_labelme(RECTANGLES), "images/train/a.jpg": PHOTO})
    [[sample]] = read_split_directories([directory / place]).samples
    assert sample.image_path == directory / "images/train/a.jpg" and np.array_equal(sample.load_labels(), LABELS)


@pytest.mark.parametrize(
    "files", [{"a.jpg": PHOTO, "a.json": build_labelme([])}, build_plain(build_gray_levels(0, 0, 0), classes=None)]
)
def test_second_directory_may_hold_only_a_negative_example(files):
    _, classes, (_, [negative]), _ = read_separate_directories(
        [write_files(FORMS["labelme"]), write_files(files, "second")]
    )
    assert classes == ["background", "cat", "dog"] and not negative.load_labels().any()
