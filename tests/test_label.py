"""label.py from end to end, in headless Chromium or, with SEGSHOT_FIREFOX=EXECUTABLE, in a stock Firefox.

Playwright drives that through WebDriver BiDi, so their versions must agree: 1.60 drives Firefox 153.
"""

import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import label
from engine.labeling.live import LiveModel
from engine.labeling.workspace import Workspace
from models import Segmenter
from models.segmenter.files import compute_digest
from tests.helpers import ROOT, SimulatedCrash, compute_iou, make_synthetic_sample
from tests.test_bands import make_sample, write_tiff

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
FIREFOX = os.environ.get("SEGSHOT_FIREFOX")
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
TIMEOUT_SECONDS = 30
WIDTH = 112
HEIGHT = 84
FIT_FRACTION = 0.97  # view.js's
MARKUP = "<img src=x onerror=alert(1)>"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium on PATH")
expect.set_options(timeout=1000 * TIMEOUT_SECONDS)


@pytest.fixture
def context():
    """Its tabs share localStorage."""
    with sync_playwright() as playwright:
        if FIREFOX:
            browser = playwright.firefox.launch(executable_path=FIREFOX, channel="moz-firefox")
        else:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        context = browser.new_context()
        context.set_default_timeout(1000 * TIMEOUT_SECONDS)
        yield context


@pytest.fixture
def targets():
    Path("photos").mkdir()
    scenes = [make_synthetic_sample(number, np.random.default_rng(number), (WIDTH, HEIGHT)) for number in (0, 10, 5)]
    for number, (image, _) in enumerate(scenes):
        image.save(f"photos/{number}.png")
    return [mask for _, mask in scenes]


@pytest.fixture
def start_label_server(base_checkpoint, targets, monkeypatch):
    """Runs the script in a thread, and yields the address that it opens."""
    addresses = queue.Queue()
    stop = threading.Event()
    run_next_task = LiveModel.run_next_task

    def run_or_stop(live):
        if stop.is_set():
            raise SimulatedCrash
        return run_next_task(live)

    def run_script(port):
        with suppress(SimulatedCrash):
            label.main(
                f"photos --out labels --ckpt {base_checkpoint} --port {port} --device cpu --precision fp32".split()
            )

    @contextmanager
    def start(port=0):
        stop.clear()
        thread = threading.Thread(target=run_script, args=[port], daemon=True)
        thread.start()
        try:
            yield addresses.get(timeout=TIMEOUT_SECONDS)
        finally:
            stop.set()
            thread.join()

    monkeypatch.setattr(LiveModel, "run_next_task", run_or_stop)
    monkeypatch.setattr("webbrowser.open", addresses.put)
    monkeypatch.setattr("engine.labeling.server.TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr("engine.labeling.live.POLL_SECONDS", 0.1)
    return start


@pytest.fixture
def tab(context, start_label_server):
    with start_label_server() as address:
        tab = Tab(context, address)
        yield tab
        assert tab.errors == []


class Tab:
    def __init__(self, context, address):
        self.page = context.new_page()
        self.address = address
        self.errors = []
        self.dialogs = []
        self.confirms = True
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("dialog", self.answer_dialog)
        self.open(address)

    def answer_dialog(self, dialog):
        self.dialogs.append((dialog.type, dialog.message))
        dialog.accept() if self.confirms else dialog.dismiss()

    def open(self, address):
        self.page.goto("about:blank")
        self.page.goto(address)
        expect(self.page.locator("#name")).not_to_be_empty()

    def get_screen_point(self, x, y):
        """Of the point (x, y) of an image that is fitted to the canvas."""
        box = self.page.locator("#canvas").bounding_box()
        scale = FIT_FRACTION * min(box["width"] / WIDTH, box["height"] / HEIGHT)
        center = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        return center[0] + (x - WIDTH / 2) * scale, center[1] + (y - HEIGHT / 2) * scale

    def paint(self, key, *points):
        if key:
            self.page.keyboard.press(key)
        self.page.mouse.move(*self.get_screen_point(*points[0]))
        self.page.mouse.down()
        for point in points[1:]:
            self.page.mouse.move(*self.get_screen_point(*point))
        self.page.mouse.up()

    def paint_dot(self, key, position):
        """At the pixel (position, position)."""
        self.paint(key, (position + 0.5, position + 0.5))

    def paint_both_classes(self):
        self.paint("1", (10, 25), (35, 60))
        self.paint("0", (55, 5), (55, 80), (100, 40), (80, 25))
        self.wait_until_saved()

    def rename_first_class(self, text):
        name = self.page.locator("#classes input").nth(1)
        name.dispatch_event("dblclick") if FIREFOX else name.dblclick()  # BiDi sends two separate clicks
        self.page.keyboard.type(text)

    def add_class(self, text):
        self.page.bring_to_front()
        self.page.click("#add")
        self.page.keyboard.type(text)

    def open_image(self, name):
        self.page.click(f"#thumbnails button[title='{name}']")
        expect(self.page.locator("#name")).to_have_text(name)

    def disconnect(self):
        self.page.route("**/edit", lambda route: route.abort())
        self.page.route("**/mask/*", lambda route: route.abort())

    def reconnect(self):
        self.page.unroute_all()

    def assert_text_contains(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text)

    def capture_canvas(self):
        self.page.mouse.move(0, 0)
        self.page.evaluate("() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return self.page.evaluate("() => document.querySelector('#canvas').toDataURL()")

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline and self.errors == []
            self.page.wait_for_timeout(20)

    def wait_until_saved(self):
        expect(self.page.locator("#status")).to_have_text("Saved")

    def wait_for_dots(self, labels, name="0"):
        """`labels` are by position on the mask's diagonal."""
        self.wait_until(lambda: {position: read_mask(name)[position, position] for position in labels} == labels)

    def wait_for_classes(self, *names):
        self.wait_until(lambda: read_classes() == ["background", *names])


def read_mask(name="0"):
    with suppress(FileNotFoundError):
        return np.array(Image.open(f"labels/masks/{name}.png"))
    return np.full((HEIGHT, WIDTH), 255)


def read_classes():
    path = Path("labels/classes.txt")
    return path.read_text("utf-8").splitlines() if path.exists() else None


def test_paint_reload_accept_and_predict(context, start_label_server, targets, run_predict):
    with start_label_server() as address:
        tab = Tab(context, address)
        tab.assert_text_contains("#hint", "Paint a stroke")
        tab.rename_first_class(f"{MARKUP}\n")
        tab.assert_text_contains("#hint", MARKUP)
        tab.paint_both_classes()
        shown = tab.capture_canvas()
        tab.page.keyboard.press("h")
        assert tab.capture_canvas() != shown
        tab.page.reload()
        tab.wait_until(lambda: tab.capture_canvas() == shown)

        shutil.copy("labels/model.pt", "shown.pt")
        tab.open_image("1")
        tab.wait_until_saved()
        tab.page.click("#accept")
        tab.wait_until(lambda: 255 not in read_mask("1"))
        tab.open_image("0")
        tab.paint_dot("1", 70)  # against the prediction
        tab.wait_for_dots({70: 1})
    assert tab.dialogs == []
    assert compute_iou(read_mask("1"), targets[1], 1) > 0.8
    run_predict("photos/1.png --ckpt shown.pt --out out")
    assert np.array_equal(Image.open("out/masks/1.png"), read_mask("1"))
    assert Path("out/classes.txt").read_text().splitlines() == ["background", MARKUP]
    make_synthetic_sample(20, np.random.default_rng(1), (WIDTH, HEIGHT))[0].save("new.png")
    run_predict("new.png --support labels --only-new --out again")
    assert (
        compute_iou(
            Image.open("again/masks/new.png"),
            make_synthetic_sample(20, np.random.default_rng(1), (WIDTH, HEIGHT))[1],
            1,
        )
        > 0.8
    )

    run_predict("photos/0.png --ckpt labels/model.pt --out painted")
    is_painted = read_mask() != 255
    assert np.array_equal(np.array(Image.open("painted/masks/0.png"))[is_painted], read_mask()[is_painted])


def test_polygon_eraser_zoom_pan_and_history(tab):
    page = tab.page
    page.keyboard.press("p")
    for vertex in [(10, 20), (30, 20), (30, 50), (10, 50)]:
        page.mouse.click(*tab.get_screen_point(*vertex))
    page.locator("#classes input").nth(1).click()  # Enter stays the canvas's
    page.keyboard.press("Enter")
    expected = np.full((HEIGHT, WIDTH), 255)
    expected[20:50, 10:30] = 1
    tab.wait_until(lambda: np.array_equal(read_mask(), expected))

    for vertex in [(60, 20), (80, 20), (80, 50), (100, 80)]:
        page.mouse.click(*tab.get_screen_point(*vertex))
    page.keyboard.press("Control+z")  # removes the last vertex, and not the first polygon
    page.mouse.click(*tab.get_screen_point(60, 50))
    page.keyboard.press("Enter")
    expected[20:50, 60:80] = 1
    tab.wait_until(lambda: np.array_equal(read_mask(), expected))

    page.locator("#size").fill("2")
    x, y = tab.get_screen_point(20.5, 30.5)
    page.mouse.move(x, y)
    page.keyboard.down("Control")  # as a trackpad's pinch does
    for _ in range(40):
        page.mouse.wheel(0, -3)
    page.keyboard.up("Control")
    page.locator("#classes input").nth(1).click()  # and so does Space
    page.keyboard.down(" ")
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 200, y + 70)
    page.mouse.up()
    page.keyboard.up(" ")
    page.keyboard.press("e")
    page.mouse.click(x + 207, y + 70)  # without the zoom, that is the next pixel
    erased = expected.copy()
    erased[30, 20] = 255
    tab.wait_until(lambda: np.array_equal(read_mask(), erased))
    page.keyboard.press("Control+z")
    tab.wait_until(lambda: np.array_equal(read_mask(), expected))
    page.click("#redo")
    tab.wait_until(lambda: np.array_equal(read_mask(), erased))


def test_wheel_zooms_at_any_browser_zoom_and_so_do_the_buttons(tab):
    fitted = tab.capture_canvas()
    tab.page.click("#zoom-in")
    assert tab.capture_canvas() != fitted
    tab.page.click("#zoom-out")
    assert tab.capture_canvas() == fitted
    for position, browser_zoom in ((20, 0.9), (40, 1.1)):
        x, y = map(round, tab.get_screen_point(position + 0.5, position + 0.5))
        notch = {"deltaY": -100 / browser_zoom, "wheelDeltaY": round(120 / browser_zoom), "clientX": x, "clientY": y}
        tab.page.evaluate("(notch) => canvas.dispatchEvent(new WheelEvent('wheel', notch))", notch)
        tab.page.mouse.click(x, y)  # a zoom keeps this pixel under the pointer, and a pan does not
        tab.wait_for_dots({position: 1})
        tab.page.click("#fit")


@pytest.mark.skipif(bool(FIREFOX), reason="only Chromium's protocol injects pen and touch input")
def test_pen_paints_and_erases_and_two_fingers_pinch(tab):
    devtools = tab.page.context.new_cdp_session(tab.page)

    def send_pen(kind, position, buttons=1):
        x, y = tab.get_screen_point(position + 0.5, position + 0.5)
        event = {"type": kind, "x": x, "y": y, "button": "left", "buttons": buttons, "pointerType": "pen"}
        devtools.send("Input.dispatchMouseEvent", event | {"clickCount": 1})

    def send_touch(kind, *positions):
        points = [tab.get_screen_point(position + 0.5, position + 0.5) for position in positions]
        touches = [{"x": x, "y": y, "id": i} for i, (x, y) in enumerate(points)]
        devtools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})

    send_pen("mousePressed", 10)
    send_touch("touchStart", 70)  # the palm
    send_touch("touchEnd")
    send_pen("mouseMoved", 14)
    send_pen("mouseReleased", 14, buttons=0)
    send_touch("touchStart", 20)
    send_touch("touchMove", 26)
    send_touch("touchEnd")
    tab.wait_for_dots({10: 1, 14: 1, 20: 1, 26: 1, 70: 255})
    tab.page.keyboard.press("e")
    send_pen("mousePressed", 10)
    send_pen("mouseReleased", 10, buttons=0)
    tab.wait_for_dots({10: 255, 14: 1})

    tab.page.keyboard.press("b")
    send_touch("touchStart", 40, 60)
    send_touch("touchMove", 30, 70)  # twice the scale, around 50
    send_touch("touchEnd")
    send_touch("touchStart", 62)
    send_touch("touchEnd")
    tab.wait_for_dots({56: 1, 62: 255, 40: 255, 60: 255})


def test_first_action_after_typing_a_name_is_kept(tab):
    tab.page.route("**/edit", lambda route: tab.page.wait_for_timeout(200) or route.continue_())
    tab.add_class("apple")
    tab.paint_dot(None, 10)
    tab.add_class("pear")
    tab.page.locator("#classes input").nth(1).click()
    tab.paint_dot(None, 20)
    tab.wait_for_dots({10: 2, 20: 1})
    tab.wait_for_classes("object", "apple", "pear")


def test_removing_renaming_and_adding_classes_are_undone(tab):
    page = tab.page
    tab.paint_dot("1", 10)
    tab.add_class("fig\n")
    tab.add_class("date\n")
    page.keyboard.press("2")
    page.click("[title='Remove object']")
    tab.wait_for_classes("fig", "date")
    expect(page.locator("#classes [aria-current=true] input")).to_have_value("fig")
    tab.add_class("object\n")
    tab.rename_first_class("Date\n")
    tab.assert_text_contains("#alert", "already a class named “Date”")
    tab.rename_first_class("figs\n")
    tab.wait_for_classes("figs", "date", "object")
    expect(page.locator("#alert")).to_be_hidden()
    for expected in (["fig", "date", "object"], ["fig", "date"], ["object", "fig", "date"], ["object", "fig"]):
        page.keyboard.press("Control+z")
        tab.wait_for_classes(*expected)
    tab.wait_for_dots({10: 1})


def test_removing_a_class_is_confirmed_and_is_restored_after_a_restart(context, start_label_server):
    with start_label_server() as address:
        tab = Tab(context, address)
        tab.paint("1", (10.5, 10.5), (20, 10))
        tab.add_class("fig\n")
        tab.confirms = False
        tab.page.click("[title='Remove object']")
        tab.wait_until(lambda: tab.dialogs)
        assert f"{np.sum(read_mask() == 1)} pixels in 1 photo" in tab.dialogs[0][1]
        tab.wait_for_classes("object", "fig")
        tab.confirms = True
        tab.page.click("[title='Remove object']")
        tab.wait_for_dots({10: 255})
    with start_label_server() as address:
        tab.open(address)
        tab.page.click("#removed summary")
        tab.page.click("text=Restore object")
        tab.wait_for_dots({10: 1})
        tab.wait_for_classes("object", "fig")


def test_hidden_prediction_is_not_accepted_and_background_is_requested(tab):
    tab.paint("1", (10, 25), (35, 60))
    prompt = tab.page.locator("#background-prompt")
    expect(prompt).to_be_visible()
    x, y = tab.get_screen_point(35, 60)
    assert abs(prompt.bounding_box()["x"] - x) < 50 and abs(prompt.bounding_box()["y"] - y) < 50
    tab.paint_both_classes()
    tab.page.keyboard.press("1")
    expect(prompt).to_be_hidden()

    tab.page.keyboard.type("hah")
    tab.page.locator("#classes input").nth(1).click()
    tab.page.keyboard.type("cat")
    tab.assert_text_contains("#alert", "double-click")
    tab.paint_dot("1", 3)
    tab.wait_for_dots({3: 1})
    assert np.mean(read_mask() == 255) > 0.8
    tab.wait_until_saved()
    tab.page.keyboard.press("a")
    tab.wait_until(lambda: 255 not in read_mask())


def test_two_tabs_merge_their_scribbles_and_undo_only_their_own(tab, context):
    other = Tab(context, tab.address)
    tab.paint("1", (10.5, 10.5), (20.5, 20.5))
    tab.wait_for_dots({10: 1, 20: 1})
    other.paint("1", (20.5, 20.5), (30.5, 30.5))
    other.wait_for_dots({30: 1})
    tab.page.keyboard.press("Control+z")
    tab.wait_for_dots({10: 255, 20: 1, 30: 1})

    tab.add_class("fig\n")
    tab.wait_for_classes("object", "fig")
    tab.disconnect()
    tab.paint_dot("2", 40)
    tab.assert_text_contains("#status", "Not saved")
    other.add_class("date\n")
    other.page.click("[title='Remove object']")
    other.wait_for_classes("fig", "date")
    other.paint_dot("2", 50)
    other.wait_for_dots({50: 2, 40: 255})
    tab.reconnect()
    tab.wait_for_dots({40: 1, 50: 2})


def test_unsaved_scribbles_of_two_tabs_survive_a_full_disk_and_a_restart(context, start_label_server, monkeypatch):
    def fail_to_commit(*_):
        raise OSError("No space left on device")

    with start_label_server() as address:
        tabs = [Tab(context, address) for _ in range(2)]
        with monkeypatch.context() as patch:
            patch.setattr(Workspace, "commit", fail_to_commit)
            tabs[0].paint_dot("1", 10)
            tabs[0].assert_text_contains("#alert", "No space left")
        tabs[0].wait_for_dots({10: 1})
    for tab, position in zip(tabs, (20, 30)):
        tab.paint_dot("0", position)
        tab.assert_text_contains("#alert", "does not answer")
        tab.assert_text_contains("#status", "Not saved")
    tabs[1].page.close()
    with start_label_server(urlsplit(address).port) as address:
        tabs[0].open(address)
        tabs[0].wait_for_dots({10: 1, 20: 0, 30: 0})
        assert [kind for kind, _ in tabs[0].dialogs] == ["beforeunload"]


@pytest.mark.skipif(bool(FIREFOX), reason="Playwright gets no download event through BiDi")
def test_unsaved_scribbles_are_downloaded_and_loaded_on_another_port(context, start_label_server):
    with start_label_server() as address:
        tab = Tab(context, address)
    tab.paint_dot("1", 10)
    with tab.page.expect_download() as download:
        tab.page.click("#download")
    download.value.save_as("strokes.json")
    with start_label_server() as other_address:
        tab.open(other_address.replace("127.0.0.1", "localhost"))  # another origin, even if the port is the same
        tab.page.set_input_files("#load-file", "strokes.json")
        tab.wait_for_dots({10: 1})


def test_scribbles_of_a_replaced_or_deleted_image_are_kept_aside_and_the_others_saved(context, start_label_server):
    with start_label_server() as address:
        tab = Tab(context, address)
        tab.page.route("**/edit", lambda route: route.abort())
        for name in "012":
            tab.open_image(name)
            tab.paint_dot("1", 10)
    Path("photos/0.png").rename("original.png")
    make_synthetic_sample(3, np.random.default_rng(3), (WIDTH, HEIGHT))[0].save("photos/0.png")
    Path("photos/1.png").unlink()
    with start_label_server(urlsplit(address).port) as address:
        tab.reconnect()
        tab.open(address)
        tab.wait_for_dots({10: 1}, "2")
        tab.assert_text_contains("#alert", "“0” has been deleted or replaced")
        assert os.listdir("labels/masks") == ["2.png"]
        Path("original.png").replace("photos/0.png")
        tab.wait_for_dots({10: 1})
        tab.assert_text_contains("#alert", "“1” has been deleted or replaced")
        tab.page.click("#discard")
        expect(tab.page.locator("#alert")).to_be_hidden()


def test_backup_of_release_0_7_is_saved(tab):
    key = f"{compute_digest(os.path.abspath('labels'))} 0"
    backup = {"runs": [1, 1, 255, WIDTH, 0, 1, 255, WIDTH * (HEIGHT - 1) - 2], "classes": ["background", "object"]}
    tab.page.evaluate("([key, value]) => localStorage.setItem(key, value)", [key, json.dumps(backup)])
    tab.page.reload()
    tab.wait_for_dots({0: 1, 1: 0, 2: 255})


def test_list_is_ranked_searched_and_filtered_and_skips_a_corrupt_image(context, start_label_server, monkeypatch):
    make_synthetic_sample(0, np.random.default_rng(1), (WIDTH, HEIGHT))[0].save("photos/0b.jpg")
    Path("photos/0b.jpg").write_bytes(Path("photos/0b.jpg").read_bytes()[:-300])
    priorities = {1: 0.1, 2: 0.2, 3: 0.9}  # by index: 0b, 1 and 2
    predict = LiveModel.predict

    def predict_with_priority(live, index):
        predict(live, index)
        if index in live.predictions:
            live.predictions[index] = live.predictions[index]._replace(review_priority=(0, priorities.get(index, 0)))

    monkeypatch.setattr(LiveModel, "predict", predict_with_priority)
    with start_label_server() as address:
        tab = Tab(context, address)
        page = tab.page
        tab.assert_text_contains("#position", "1 of 4")
        page.keyboard.press("ArrowRight")
        tab.assert_text_contains("#alert", "0b.jpg")
        expect(page.locator("#name")).to_have_text("1")
        page.keyboard.press("ArrowLeft")
        expect(page.locator("#name")).to_have_text("0")
        tab.paint_both_classes()

        def list_names():
            return page.evaluate("() => [...thumbnails.children].map((cell) => cell.title)")

        assert list_names() == ["0", "0b", "1", "2"]  # the visited part holds still
        tab.open(address)
        tab.wait_until(lambda: list_names() == ["0", "2", "1", "0b"])
        page.select_option("#filter", "painted")
        assert list_names() == ["0"]
        page.select_option("#filter", "all")
        page.click("#search")
        page.keyboard.type("1\n")
        expect(page.locator("#name")).to_have_text("1")
        tab.assert_text_contains("#position", "1 of 1")


def test_shown_bands_are_chosen_and_a_class_in_the_fifth_is_learned(context, start_label_server):
    shutil.rmtree("photos")
    values, mask = make_sample(0)
    write_tiff("photos/0.tif", values)
    rows, columns = np.nonzero(mask)
    with start_label_server() as address:
        tab = Tab(context, address)
        default_view = tab.capture_canvas()
        tab.page.select_option("#bands select >> nth=0", "5")
        tab.wait_until(lambda: tab.capture_canvas() != default_view)
        tab.paint("1", (columns.min() + 4, rows.min() + 4), (columns.max() - 4, rows.max() - 4))
        tab.paint("0", (2, 2), (WIDTH - 5, 2), (WIDTH - 5, HEIGHT - 3), (2, HEIGHT - 3))
        tab.wait_until_saved()
        tab.page.click("#accept")
        tab.wait_until(lambda: 255 not in read_mask())
    assert compute_iou(read_mask(), mask, 1) > 0.7
    assert Segmenter.load("labels/model.pt").band_count == 6


RUN_WITH_TINY_ENCODER = """
import runpy, sys
sys.path.insert(0, sys.argv[1])
from models import vit
from tests.helpers import TINY
vit.SIZES.update(TINY)
del sys.argv[1]
runpy.run_path(f"{sys.path[0]}/label.py", run_name="__main__")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP"])
def test_signal_during_a_refit_leaves_a_model_that_fits_the_labels(
    base_checkpoint, custom_dataset, targets, signal_name
):
    flags = f"photos --out labels --ckpt {base_checkpoint} --support {custom_dataset}/val".split()
    flags += ["--port=0", "--device=cpu", "--no-browser"]
    with subprocess.Popen(
        [sys.executable, "-c", RUN_WITH_TINY_ENCODER, ROOT, *flags],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the tests may run under nohup
    ) as server:
        address = next(line.strip() for line in server.stdout if line.startswith("http"))
        edit = {"id": "1", "type": "add_class", "class_id": 1000, "name": "late"}
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}edit", json.dumps(edit).encode())
        server.send_signal(signal.Signals[signal_name])
        server.communicate()
    assert Segmenter.load("labels/model.pt", None, "cpu", "fp32").classes == read_classes()
    assert read_classes()[-1] == "late"
