"""label.py's HTTP server. It listens on loopback only, and every request needs the token of its address."""

import hmac
import json
import secrets
import sys
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

from models.segmenter.bands import check_band_count, count_bands, render_bands
from models.segmenter.files import InputError, compute_digest

from ..drawing import draw_overlay, encode_image
from ..photos.colors import PALETTE
from .edits import Editor, encode_spans
from .live import LiveModel
from .workspace import Workspace

DEFAULT_PORT = 8471  # a browser keeps unsaved strokes by port, so a restarted server should have the same
LOOPBACK = ("127.0.0.1", "localhost", "::1")
MAX_BODY_BYTES = 2**26
MAX_DISPLAY_SIDE = 8192  # of an image as it is shown; its mask always has every pixel
TIMEOUT_SECONDS = 10  # of a long poll for the state, and of a request's headers
PAGE_DIRECTORY = Path(__file__).with_name("page")
CONTENT_TYPES = {".html": "text/html; charset=utf-8", ".css": "text/css", ".js": "text/javascript"}
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Response(NamedTuple):
    content: bytes
    content_type: str = "application/octet-stream"
    metadata: Any = None  # goes into a header, as JSON
    status: HTTPStatus = HTTPStatus.OK


def build_json_response(content: Any, status: HTTPStatus = HTTPStatus.OK) -> Response:
    return Response(json.dumps(content).encode(), "application/json", status=status)


class PageServer(ThreadingHTTPServer):
    request_queue_size = 64
    allow_reuse_address = sys.platform != "win32"  # where it would let two servers share a port

    def __init__(self, port: int | None, workspace: Workspace, live: LiveModel, proxy_url: str | None = None) -> None:
        self.workspace = workspace
        self.editor = Editor(workspace)
        self.live = live
        self.indices = set(map(str, range(len(workspace.catalog.entries))))
        self.token = secrets.token_urlsafe(24)
        self.files = {file.name: file for file in PAGE_DIRECTORY.iterdir()} | {"": PAGE_DIRECTORY / "index.html"}
        self.proxy = urlsplit(proxy_url.rstrip("/")) if proxy_url else None
        try:
            super().__init__((LOOPBACK[0], DEFAULT_PORT if port is None else port), Handler)
        except OSError as error:
            if port is not None or proxy_url:
                message = f"cannot listen on port {port or DEFAULT_PORT} ({error.strerror}). Choose another --port."
                raise OSError(message) from error
            super().__init__((LOOPBACK[0], 0), Handler)
        root = self.proxy.geturl() if self.proxy else f"http://{LOOPBACK[0]}:{self.server_port}"
        self.address = f"{root}/{self.token}/"

    def get_state(self) -> dict[str, Any]:
        workspace = self.workspace
        live = self.live
        state_version = live.state_version
        ranked = sorted(live.predictions.items(), key=lambda pair: pair[1].review_priority, reverse=True)
        with workspace.lock:
            painted = set(workspace.list_painted())
            return {
                "state_version": state_version,
                "version": workspace.version,
                "classes": [label_class._asdict() for label_class in workspace.table.classes],
                "painted": [index for index, entry in enumerate(workspace.catalog.entries) if entry in painted],
                "fitted_version": live.version,
                "fit_index": live.fit_index,
                "is_final": live.is_final,
                "has_background": bool(live.entries_with_background),
                "error": live.error,
                "predicted": [
                    {"index": index, "fit_index": prediction.fit_index, "is_unlike": prediction.is_out_of_distribution}
                    for index, prediction in ranked
                ],
            }

    def handle_get(self, route: list[str], query: dict[str, list[str]]) -> Response | None:
        workspace = self.workspace
        live = self.live
        match route:
            case [name] if name in self.files:
                return Response(self.files[name].read_bytes(), CONTENT_TYPES[self.files[name].suffix])
            case ["directory"]:
                names = [entry.name for entry in workspace.catalog.entries]
                path_digest = compute_digest(str(workspace.path))
                description = {"id": workspace.id, "path_digest": path_digest, "names": names}
                return build_json_response(description | {"colors": PALETTE, "bands": workspace.catalog.bands})
            case ["state"]:
                with live.state_changed:
                    since = query.get("since")
                    live.state_changed.wait_for(lambda: [str(live.state_version)] != since, TIMEOUT_SECONDS)
                return build_json_response(self.get_state())
            case ["pixel-counts", class_id] if class_id.isdecimal() and len(class_id) < 10:
                with workspace.lock:
                    return build_json_response(workspace.count_pixels(int(class_id)))
            case [resource, index] if index in self.indices:
                return self.get_image_resource(resource, int(index), query.get("band", []))
        return None

    def get_image_resource(self, resource: str, index: int, shown_bands: list[str]) -> Response | None:
        workspace = self.workspace
        catalog = workspace.catalog
        entry = catalog.entries[index]
        prediction = self.live.predictions.get(index)
        if resource == "image":
            image = catalog.load_image(entry)
            band_indices = {str(index + 1): index for index in range(count_bands(image) or 0)}
            if len(shown_bands) == 3 and band_indices.keys() >= set(shown_bands):
                image = render_bands(image, [band_indices[number] for number in shown_bands])
            image = image.reduce(-(-max(image.size) // MAX_DISPLAY_SIDE))
            return Response(encode_image(image, "JPEG", quality=95, subsampling=0), "image/jpeg")
        if resource == "thumbnail":
            thumbnail = catalog.load_thumbnail(entry)
            if prediction:
                colors = {label: PALETTE[(label - 1) % len(PALETTE)] for label in range(1, len(workspace.table.ids))}
                thumbnail = draw_overlay(thumbnail, prediction.thumbnail_labels, colors)
            return Response(encode_image(thumbnail, "JPEG", quality=85), "image/jpeg")
        if resource == "mask":
            check_band_count(catalog.load_image(entry), self.live.band_count)
            digest = catalog.get_digest(entry)
            with workspace.lock:
                class_ids = workspace.read_class_ids(entry)
                metadata = {"shape": class_ids.shape, "digest": digest, "version": workspace.version}
            metadata["band_count"] = count_bands(catalog.load_image(entry))
            return Response(encode_spans(class_ids).tobytes(), metadata=metadata)
        if resource == "prediction" and prediction:
            metadata = {"version": prediction.version, "fit_index": prediction.fit_index}
            return Response(prediction.spans, metadata=metadata)
        return None

    def handle_post(self, route: list[str], content: Any) -> Response | None:
        match route, content:
            case ["queue"], [_, *_] as indices if set(map(repr, indices)) <= self.indices:
                self.live.set_prediction_queue(indices)
            case ["edit"], edit:
                self.editor.apply_edit(edit)
            case _:
                return None
        self.live.notify_state_changed()
        return build_json_response(self.get_state())


class Handler(BaseHTTPRequestHandler):
    server: PageServer
    timeout = TIMEOUT_SECONDS

    def log_message(self, *_: Any) -> None:
        """The log would show the token."""

    def is_authorized(self, token: str) -> bool:
        """Any local port will do, since ssh may forward from another. A proxy may pass on its own Host, or not."""
        host = self.headers.get("Host", "")
        name, _, port = host.rpartition(":")
        origins = [f"http://{host}"] if (name if port.isdecimal() else host).strip("[]") in LOOPBACK else []
        proxy = self.server.proxy
        if proxy and (origins or host == proxy.netloc.lower()):
            origins.append(f"{proxy.scheme}://{proxy.netloc.lower()}")
        is_allowed_origin = bool(origins) and self.headers.get("Origin", origins[0]) in origins
        return is_allowed_origin and hmac.compare_digest(token.encode(), self.server.token.encode())

    def build_response(self) -> Response:
        path, _, query = self.path.partition("?")
        proxy_path = self.server.proxy.path if self.server.proxy else ""
        token, *route = path.removeprefix(f"{proxy_path}/").removeprefix("/").split("/")
        if not self.is_authorized(token):
            message = "Open the address that label.py printed last. Behind a proxy, pass its address as --proxy-url"
            return build_json_response({"error": message}, HTTPStatus.FORBIDDEN)
        self.connection.settimeout(None)  # a large image takes any time on a slow link
        if self.command == "GET":
            response = self.server.handle_get(route, parse_qs(query))
        else:
            length = self.headers.get("Content-Length", "0")
            if not length.isdecimal() or len(length) > len(str(MAX_BODY_BYTES)) or int(length) > MAX_BODY_BYTES:
                message = f"A request has at most {MAX_BODY_BYTES:,} bytes"
                return build_json_response({"error": message}, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
            try:
                content = json.loads(self.rfile.read(int(length)))
            except (ValueError, RecursionError) as error:
                raise InputError(f"the request is not JSON ({error})") from error
            response = self.server.handle_post(route, content)
        return response or build_json_response({"error": "There is no such resource"}, HTTPStatus.NOT_FOUND)

    def do_GET(self) -> None:
        try:
            response = self.build_response()
        except InputError as error:
            response = build_json_response({"error": str(error)}, HTTPStatus.BAD_REQUEST)
        except OSError as error:
            response = build_json_response({"error": str(error)}, HTTPStatus.INTERNAL_SERVER_ERROR)
        headers = {
            "Content-Type": response.content_type,
            "Content-Length": str(len(response.content)),
            "Metadata": json.dumps(response.metadata),
        }
        with suppress(ConnectionError):  # the page no longer waits for it
            self.send_response(response.status)
            for name, value in (SECURITY_HEADERS | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.content)

    do_POST = do_GET
