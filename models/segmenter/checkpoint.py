"""The checkpoint format: one file of tensors and built-in types.

Every key is spelled out here, except those of added classes: see `Segmenter.pack_checkpoint`.
"""

import os
import pickle
import zipfile
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from .. import swin
from ..matcher import Matcher
from .files import InputError, open_atomic
from .network import MEAN, STD, EncoderDecoder

FORMAT = 8  # a new key needs a new number
DEFAULT_MODEL = Path(__file__).parent.with_name("default.pt")
SHIPPED_MODELS = {  # by their encoders
    "dinov2-s": DEFAULT_MODEL.with_name("dinov2-s.pt"),
    "dinov2": DEFAULT_MODEL,
    "dinov2-l": DEFAULT_MODEL.with_name("dinov2-l.pt"),
}
MAX_CAUSE_LENGTH = 160
Model = TypeVar("Model", bound=EncoderDecoder)


def get_cpu_state(module: nn.Module | None) -> dict[str, torch.Tensor] | None:
    if module is None:
        return None
    return {name: tensor.cpu() for name, tensor in module.state_dict().items()}


def pack_model(model: EncoderDecoder) -> dict[str, Any]:
    """Return the checkpoint of `model`, with no added classes."""
    return {
        "segshot_format": FORMAT,
        "enc": model.enc,
        "dec": model.dec,
        "classes": model.classes,
        "preprocessing": {
            "size": model.size,
            "long_side": model.long_side,
            "crop": model.crop,
            "mean": MEAN,
            "std": STD,
            "bands": model.bands,
            "band_statistics": model.band_statistics,
        },
        "trained_on": model.trained_on,
        "frozen_encoder": {"id": model.encoder_id, "weights": model.weights} if model.frozen else None,
        "state": get_cpu_state(model.get_trainable_modules()),
        "matcher": get_cpu_state(model.matcher),
        "added": [],
        "supports": {},
        "outputs": {"classes": model.classes, "keeps_base": True, "added": [], "colours": {}, "objects": {}},
    }


def restore_model(model: EncoderDecoder, saved: dict[str, Any]) -> None:
    """Load all of `saved` but its added classes into a model of the same architecture."""
    model.set_band_statistics(saved["preprocessing"]["band_statistics"])
    model.get_trainable_modules().load_state_dict(saved["state"])
    model.size = saved["preprocessing"]["size"]
    model.long_side = saved["preprocessing"]["long_side"]
    model.crop = saved["preprocessing"]["crop"]
    model.bands = saved["preprocessing"]["bands"]
    model.trained_on = saved["trained_on"]
    model.matcher = Matcher.from_state(saved["matcher"]).to(model.device) if saved["matcher"] else None


def find_encoder_weights(saved: dict[str, Any]) -> str | None:
    """Return the --weights file of the checkpoint's frozen encoder, if it had one and the file still exists."""
    weights = (saved["frozen_encoder"] or {}).get("weights")
    return weights if weights and Path(weights).exists() else None


def build_saved_model(
    model_class: type[Model],
    saved: dict[str, Any],
    path: str | Path,
    weights: str | Path | None,
    device: str | None,
    precision: str | None,
) -> Model:
    """Build the model of `saved`, which was read from `path`. `weights` is a local file for a frozen encoder."""
    frozen = saved["frozen_encoder"]
    model = model_class(
        saved["enc"],
        saved["dec"],
        saved["classes"],
        weights=weights or find_encoder_weights(saved),
        device=device,
        precision=precision,
        pretrained=bool(frozen),
        train_encoder=not frozen,
    )
    if frozen and frozen["id"] != model.encoder_id:
        source = frozen["weights"] or "the default download"
        raise InputError(f"{path} was trained over other {model.enc} weights: {source}. Pass those as --weights.")
    try:
        restore_model(model, saved)
    except RuntimeError as error:
        raise InputError(f"the weights in {path} are not those of {model.enc} + {model.dec}.") from error
    return model


def load_model(
    path: str | Path, weights: str | None = None, device: str | None = None, precision: str | None = None
) -> EncoderDecoder:
    """Load a checkpoint of train_base.py or ssformer_train.py."""
    saved = read_checkpoint(path)
    if saved["added"]:
        raise InputError(f"{path} has added classes, and so is not a base model. Use a training run's best.pt.")
    return build_saved_model(EncoderDecoder, saved, path, weights, device, precision)


def save_model(model: EncoderDecoder, path: Path) -> None:
    write_tensors(pack_model(model), path)


def read_tensors(path: Path) -> Any:
    """Load `path` after verifying its archive's checksums, which torch.load ignores."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise InputError("a checksum does not match")
        try:
            return torch.load(path, "cpu", weights_only=True)
        except pickle.UnpicklingError:  # SSformer's published files also hold MMSegmentation's objects
            return swin.read_weights(path)
    except Exception as error:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.filename):
            raise
        cause = " ".join(str(error).split())[:MAX_CAUSE_LENGTH] or type(error).__name__
        raise InputError(f"{path} cannot be read as a checkpoint ({cause}). If it is damaged, restore it.") from error


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Return the checkpoint at `path`, migrated to the newest format."""
    if not Path(path).is_file():
        hint = "A training run writes best.pt, and label.py has a model.pt only once it is fitted to every scribble."
        raise FileNotFoundError(f"{path} is not a file. {hint}")
    saved = read_tensors(Path(path))
    try:
        if "segshot_format" not in saved:
            from .mmsegmentation import convert_checkpoint

            saved = convert_checkpoint(saved)
    except Exception as error:
        raise InputError(f"{path} is not a checkpoint of segshot or SSformer. Use a run's best.pt.") from error
    version = saved["segshot_format"]
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this segshot reads up to {FORMAT}. Update segshot.")
    if version < FORMAT:
        from .migrations import migrate

        migrate(saved)
    return saved


def write_tensors(content: Any, path: Path) -> None:
    with open_atomic(path) as file:
        torch.save(content, file)
        file.flush()
        os.fsync(file.fileno())
