"""The installed `segshot` command: `segshot predict photos/` is `python predict.py photos/`."""

import argparse
import runpy
import sys
from importlib.metadata import version
from pathlib import Path

SCRIPTS = {
    "label": "paint a few scribbles in the browser, and get a model",
    "predict": "masks for your images; with --support, of your own classes",
    "score": "a model's IoU on labeled images",
    "export": "a model as one ONNX file",
    "train_base": "the few-shot paper's first stage: train on base classes",
    "gfss": "its second stage: add the novel classes, and score",
    "table": "its Table 1, or a benchmark's row",
    "ssformer_train": "train or score SSformer",
}


def main() -> None:
    parser = argparse.ArgumentParser("segshot", description="Few-shot semantic segmentation. Try: segshot predict -h")
    parser.add_argument("--version", action="version", version=f"segshot {version('segshot')}")
    scripts = parser.add_subparsers(dest="script", metavar="COMMAND", required=True)
    for name, purpose in SCRIPTS.items():
        scripts.add_parser(name, help=purpose)
    script = Path(__file__).with_name(f"{parser.parse_args(sys.argv[1:2]).script}.py")
    sys.path.insert(0, str(script.parent))
    del sys.argv[1]
    runpy.run_path(str(script), run_name="__main__")
