import argparse
import subprocess
import sys

import pytest
import torch
from PIL import Image

from engine import cli
from models.segmenter.files import InputError
from models.segmenter.network import select_device
from tests.helpers import ROOT


def test_run_main_formats_input_errors_and_keeps_other_tracebacks(monkeypatch):
    def refuse():
        raise InputError("a.png is too small")

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    with pytest.raises(SystemExit, match=r"^error: a\.png is too small$"):
        cli.run_main(refuse)
    with pytest.raises(ValueError, match="invalid literal"):
        cli.run_main(lambda: int("a bug"))


def test_import_does_not_change_pillow_pixel_limit():
    code = "from PIL import Image as I; limit = I.MAX_IMAGE_PIXELS; import predict; assert I.MAX_IMAGE_PIXELS == limit"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_unsupported_gpu_error_names_the_wheel(monkeypatch):
    def no_kernel(*_, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(InputError, match=r"(?s)no kernel image.*cu126"):
        select_device("cuda")


@pytest.mark.parametrize("core_count, process_count, expected", [(128, 8, 12), (32, 8, 4), (8, 8, 0), (4, 1, 4)])
def test_gpu_processes_divide_all_the_cores_among_their_workers(monkeypatch, core_count, process_count, expected):
    monkeypatch.setattr("os.cpu_count", lambda: core_count)
    monkeypatch.setattr(cli, "CORES", min(16, core_count))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(process_count))
    assert cli.get_worker_count(argparse.Namespace(workers=None), torch.device("cuda")) == expected
