"""Paint a few scribbles on your images in the browser, see the masks, and correct them. It saves labels and a model.

python label.py examples/photos --out labels/
"""

import argparse
import signal
import threading
import webbrowser
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from engine import cli, runs
from engine.labeling.live import LiveModel
from engine.labeling.server import DEFAULT_PORT, PageServer
from engine.labeling.support_import import import_supports
from engine.labeling.workspace import Workspace
from engine.photos import flags
from engine.photos.input_files import InputFiles
from engine.photos.supports import read_supports
from models.segmenter.files import CORES, InputError
from models.segmenter.model import Segmenter


def parse_port(text: str) -> int:
    if int(text) not in range(2**16):
        raise argparse.ArgumentTypeError("must be 0 to 65535")
    return int(text)


def parse_proxy_url(text: str) -> str:
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.query or url.fragment:
        raise argparse.ArgumentTypeError(f"must be like https://hub.example.org/user/me/proxy/8471/, got {text}")
    return text


def interrupt_on_termination() -> None:
    """Handle SIGTERM and SIGHUP as Ctrl-C, so that the model is saved. nohup's setting stays."""
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(signal.Signals[name]) == signal.SIG_DFL:
            signal.signal(signal.Signals[name], signal.default_int_handler)


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("label.py", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("photos", nargs="+", help="files and directories")
    add("--out", type=cli.parse_path, required=True, help="the labeled directory to create or resume")
    add("--support", type=cli.parse_path, action="append", help="labeled images to import; may repeat")
    add("--no-browser", action="store_true", help="only print the page's address")
    add("--port", type=parse_port, help=f"default: {DEFAULT_PORT}, or else any free one")
    add("--proxy-url", type=parse_proxy_url, help="the address at which a proxy, such as Jupyter's, forwards --port")
    flags.add_checkpoint_flags(parser)
    cli.add_void_flag(parser)
    cli.add_bands_flag(parser)
    cli.add_model_flags(parser)
    parser.set_defaults(only_new=True)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    images = InputFiles(args.photos)
    supports = read_supports(list(map(Path, args.support)), args.out, args.void) if args.support else None
    model = Segmenter.load(flags.select_checkpoint(args), args.weights, args.device, args.precision)
    if not model.matcher:
        raise InputError(f"{args.ckpt} has no matcher, and so cannot learn classes. Use a best.pt of train_base.py.")

    model.bands = args.bands or model.bands

    with closing(Workspace(args.out, images, model.bands)) as workspace:
        if supports:
            import_supports(workspace, supports.classes, list(supports.statistics.class_pixel_counts))
        live = LiveModel(model, workspace, CORES if args.workers is None else args.workers)
        with PageServer(args.port, workspace, live, args.proxy_url) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            port = server.server_port
            print(f"{len(workspace.catalog.entries)} images, {model.enc} on {runs.describe_hardware(model)}. Open:")
            print(server.address)
            if not args.proxy_url:
                print(f"From another machine, first run there: ssh -L {port}:127.0.0.1:{port} THIS_MACHINE")
            print(f"Scribbles and model.pt are saved in {args.out} as you paint. Ctrl-C ends it.", flush=True)
            if not args.no_browser:
                threading.Thread(target=webbrowser.open, args=[server.address], daemon=True).start()
            try:
                live.run()
            finally:
                server.shutdown()
                live.save_final_model()


if __name__ == "__main__":
    interrupt_on_termination()
    cli.run_main(main, "Pass --enc dinov2-s, or --device cpu", interrupt_hint="The same command resumes from here.")
