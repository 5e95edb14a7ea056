import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from models import Segmenter, vit
from tests.helpers import ROOT, TINY, load_or_skip, save_weights

MODELS = ROOT / "models"


MAPS = "[torch.randn(1, 64, 24 // s, 40 // s) for s in (1, 2, 4, 8)]"


NOT_MODELS = {"__init__"}


ALONE = {
    "matcher": (
        "(m := Matcher(8, 3))(m.prepare_query(x := torch.randn(1, 8, 3, 5)), "
        "m.build_bank([m.prepare_support(x[0], torch.eye(9).long(), 2)]))[0]",
        [1, 2, 3, 5],
    ),
    "pixel_head": (
        "PixelHeadTrainer([x := Example(torch.randn(1, 3, 42, 42), torch.randn(1, 8, 3, 3), torch.eye(42).byte())], "
        "2).fit()(x.image, x.features)",
        [1, 3, 42, 42],
    ),
    "vit": ("vit('dinov2-s')(torch.randn(1, 3, 45, 70))[0]", [1, 384, 4, 5]),
    "resnet": ("resnet('resnet34')(torch.randn(1, 3, 45, 70))[3]", [1, 512, 2, 3]),
    "swin": ("swin('swin-t')(torch.randn(1, 3, 45, 70))[3]", [1, 768, 2, 3]),
    "mlp_decoder": (f"MLPDecoder([64] * 4, 7)({MAPS})", [1, 7, 24, 40]),
    "linear": (f"LinearDecoder([64] * 4, 7)({MAPS})", [1, 7, 3, 5]),
    "upernet": (f"UPerNet([64] * 4, 7)({MAPS})", [1, 7, 24, 40]),
    "mask_transformer": (f"MaskTransformer([64] * 4, 7)({MAPS})", [1, 7, 3, 5]),
}


@pytest.mark.parametrize("file", sorted({path.stem for path in MODELS.glob("*.py")} - NOT_MODELS))
def test_model_file_imports_standalone(file):
    call, shape = ALONE[file]
    if "torch.hub" in (MODELS / f"{file}.py").read_text():
        load_or_skip(lambda: Segmenter(call.split("'")[1], "linear", ["a", "b"]))
    shutil.copy(MODELS / f"{file}.py", ".")
    code = f"from {file} import *; print(list({call}.shape))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == str(shape)


def test_model_files_have_no_device_branches():
    for path in MODELS.glob("*.py"):
        assert not re.search(r"is_cpu|is_cuda|device\.type|torch\.(cpu|cuda|backends)", path.read_text("utf-8")), path


@pytest.mark.parametrize("enc", ["dinov2", "resnet34", "swin-t"])
def test_failed_download_error_names_the_url(enc, tmp_path, monkeypatch):
    def offline(url, path):
        raise OSError("no network")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    Path("page.pth").write_text("<html>")
    for weights in (None, "missing.pth", "page.pth", save_weights(vit.ViT(TINY["dinov2"]), Path("other.safetensors"))):
        with pytest.raises(OSError, match=r"https://huggingface.co/timm/\S+ \(") as error:
            Segmenter(enc, "linear", ["a", "b"], weights=weights)
        assert len(str(error.value).splitlines()) == 2 and "--weights" in str(error.value)
        assert ("Download" in str(error.value)) == (weights is None)
