import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from engine.labeling.edits import encode_spans, paint_spans
from engine.labeling.live import LiveModel
from engine.labeling.server import MAX_BODY_BYTES, Handler, PageServer
from engine.labeling.workspace import Workspace
from engine.photos.input_files import InputFiles
from models.segmenter.files import compute_pixel_digest

MASK = np.array([[255, 255, 1], [1, 0, 255]], np.uint16)
SPANS = [2, 2, 1, 4, 1, 0]
IMAGE = Image.new("RGB", (3, 2))
PAINT = {
    "id": "1",
    "type": "paint",
    "image": "listed",
    "digest": compute_pixel_digest(IMAGE),
    "step": "1",
    "spans": SPANS,
}


@contextmanager
def start_server(image=IMAGE, proxy_url=None):
    image.save("listed.png", compress_level=0)
    IMAGE.save("private.png")
    with (
        closing(Workspace("labels", InputFiles(["listed.png"]))) as workspace,
        PageServer(0, workspace, LiveModel(None, workspace), proxy_url) as server,
    ):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server():
    with start_server() as server:
        yield server


def get_status(server, route, content=None, headers=(), token=None, prefix=""):
    body = content if content is None or isinstance(content, bytes) else json.dumps(content)
    with closing(http.client.HTTPConnection(*server.server_address)) as connection:
        path = f"{prefix}/{server.token if token is None else token}/{route}"
        connection.request("GET" if body is None else "POST", path, body, dict(headers))
        return connection.getresponse().status


def test_spans():
    assert encode_spans(MASK).ravel().tolist() == SPANS
    assert np.array_equal(paint_spans(np.full_like(MASK, 255), encode_spans(MASK)), MASK)


def test_server_requires_token_host_and_origin(server):
    assert server.server_address[0] == "127.0.0.1"
    for route, content in [("", None), ("page.js", None), ("image/0", None), ("edit", PAINT)]:
        assert get_status(server, route, content, token="") == 403
        assert get_status(server, route, content, token=server.token[:-1]) == 403
        for header in [{"Host": "site.example"}, {"Origin": "http://site.example"}, {"Origin": "null"}]:
            assert get_status(server, route, content, header) == 403
        assert not Path("labels/masks").exists()
        assert get_status(server, route, content, {"Host": "localhost:9", "Origin": "http://localhost:9"}) == 200
    assert np.array_equal(Image.open("labels/masks/listed.png"), MASK)


def test_named_proxy_is_authorized_with_or_without_its_path_and_host():
    with start_server(proxy_url="https://hub.example/user/me/proxy/8471/") as server:
        assert server.address == f"https://hub.example/user/me/proxy/8471/{server.token}/"
        origin = {"Origin": "https://hub.example"}
        for prefix in ("", "/user/me/proxy/8471"):
            for headers in (origin, origin | {"Host": "hub.example"}):
                assert get_status(server, "edit", PAINT, headers, prefix=prefix) == 200
                assert get_status(server, "edit", PAINT, headers, token="other", prefix=prefix) == 403
        for headers in (origin | {"Host": "site.example"}, {"Host": "hub.example", "Origin": "http://hub.example"}):
            assert get_status(server, "edit", PAINT, headers) == 403


def test_large_response_is_not_cut_by_header_timeout(monkeypatch):
    monkeypatch.setattr(Handler, "timeout", 0.2)
    noise = np.random.default_rng(0).integers(256, size=(2500, 2500, 3), dtype=np.uint8)  # more than sockets buffer
    with (
        start_server(Image.fromarray(noise)) as server,
        closing(http.client.HTTPConnection(*server.server_address)) as connection,
    ):
        connection.request("GET", f"/{server.token}/image/0")
        response = connection.getresponse()
        time.sleep(0.6)
        assert len(response.read()) == int(response.headers["Content-Length"]) > 10**7


def test_only_listed_images_and_the_pages_files_are_served(server):
    for route in ["private.png", "../server.py", "%2e%2e/server.py", "image/1", "image/-1", "image/../private.png"]:
        assert get_status(server, route) == 404


def test_invalid_edits_are_refused(server):
    assert get_status(server, "edit", b"", {"Content-Length": str(MAX_BODY_BYTES + 1)}) == 413
    invalid_spans = [[0], [0, 7, 1], [0, 2**70, 1], [-1, 1, 1], [0, 1, 2], [0, 1.5, 1], [0, 6, 1, 0, 6, 1], [[], 1, 1]]
    edits = [PAINT | {"spans": spans} for spans in invalid_spans]
    edits += [PAINT | {"digest": "other"}, PAINT | {"type": "fill"}, PAINT | {"id": 1}, PAINT | {"type": "undo"}]
    edits += [{"id": "2", "type": "remove_class", "class_id": class_id} for class_id in (0, 1, 2)]
    for content in [b"", b"[", [], {"id": "3", "type": "add_class", "class_id": 255, "name": "a"}, *edits]:
        assert get_status(server, "edit", content) == 400, content
    for indices in ([], [1], ["0"]):
        assert get_status(server, "queue", indices) == 404
    assert not Path("labels/masks").exists()


def test_port_in_use_is_reported(server):
    with pytest.raises(OSError, match="another --port"):
        PageServer(server.server_port, server.workspace, server.live)
