"""A training run's log: the losses, the validation scores, and the files that show them."""

import csv
import io
import math
import time
from typing import Any

from torch import Tensor

from .. import distributed
from ..charts import write_chart
from ..output_directory import OutputDirectory

COLUMNS = ("step", "loss", "miou", "seconds", "lr")
PANELS = {"loss": "Training loss", "miou": "Validation mIoU"}
MIN_LOG_INTERVAL = 10  # steps; reading the loss synchronizes with the device
MAX_LOG_INTERVAL = 100
CURVE_INTERVAL_SECONDS = 60  # drawing takes as long as an epoch on cached features may


class TrainingLog:
    """Under torchrun every process keeps one, and only the main process has an `output_directory`."""

    def __init__(self, output_directory: OutputDirectory | None, step_count: int, tensorboard: bool = False) -> None:
        self.output_directory = output_directory
        self.step_count = step_count
        self.interval = min(max(step_count // 100, MIN_LOG_INTERVAL), MAX_LOG_INTERVAL)
        self.entries: list[dict[str, float]] = []
        self.best: dict[str, Any] = {"miou": -1.0}
        self.loss_sum: Tensor | float = 0.0  # since the last entry
        self.start_time = time.perf_counter()
        self.next_curve_time = self.start_time + CURVE_INTERVAL_SECONDS
        self.tensorboard: Any = None
        if tensorboard and output_directory:
            from torch.utils.tensorboard import SummaryWriter

            self.tensorboard = SummaryWriter(str(output_directory.path / "tensorboard"))

    @property
    def last_step(self) -> int:
        return int(self.entries[-1]["step"]) if self.entries else 0

    def add_loss(self, loss: Tensor) -> None:
        self.loss_sum = self.loss_sum + loss.detach()

    def add_entry(self, step: int, learning_rate: float) -> None:
        """Log the mean loss up to `step`, counted from 1. Raises FloatingPointError if it is not finite."""
        assert isinstance(self.loss_sum, Tensor)
        loss_sum = distributed.all_reduce_sum(self.loss_sum).item() / distributed.get_world_size()
        loss = loss_sum / (step - self.last_step)
        self.check_finite(math.isfinite(loss), step)
        self.entries.append({"step": step, "loss": loss, "lr": learning_rate})
        self.loss_sum = 0.0
        self.write_scalars(loss=loss, lr=learning_rate)

    def add_metrics(self, metrics: dict[str, Any]) -> bool:
        """Attach validation `metrics` to the last entry, and return whether their mIoU is the best so far."""
        self.entries[-1] |= {"miou": metrics["miou"], "seconds": time.perf_counter() - self.start_time}
        self.write_scalars(miou=metrics["miou"])
        is_best = metrics["miou"] > self.best["miou"]
        if is_best:
            self.best = metrics | {"best_step": self.last_step}
        return is_best

    def check_finite(self, is_finite: bool, step: int) -> None:
        if not is_finite:
            saved = "The checkpoints are from before that" if "best_step" in self.best else "Nothing was saved"
            raise FloatingPointError(f"the loss turned NaN or infinite by step {step}. {saved}. Try a lower --lr.")

    def write_scalars(self, **scalars: float) -> None:
        if self.tensorboard:
            for name, value in scalars.items():
                self.tensorboard.add_scalar(name, value, self.last_step)

    def write_files(self) -> None:
        """Write log.csv, and curve.png if it is due or the run has ended."""
        assert self.output_directory
        text = io.StringIO()
        writer = csv.DictWriter(text, COLUMNS)
        writer.writeheader()
        writer.writerows(self.entries)
        self.output_directory.write("log.csv", text.getvalue().encode())
        if time.perf_counter() > self.next_curve_time or self.last_step == self.step_count:
            has_matplotlib = write_chart(self.output_directory, "curve.png", (9.6, 3.2), self.draw_curves)
            self.next_curve_time = time.perf_counter() + CURVE_INTERVAL_SECONDS if has_matplotlib else math.inf
        if self.tensorboard:
            self.tensorboard.flush()

    def draw_curves(self, figure: Any) -> None:
        for axes, (key, title) in zip(figure.subplots(1, len(PANELS)), PANELS.items()):
            entries = [entry for entry in self.entries if key in entry]
            axes.plot([entry["step"] for entry in entries], [entry[key] for entry in entries], "o-", markevery=[-1])
            axes.set(title=title, xlabel="Step", xlim=(0, self.step_count), ylim=(0, None))
            axes.grid(alpha=0.3)

    def close(self) -> dict[str, Any]:
        """Return the best validation's metrics and all the entries, as results.json has them."""
        if self.tensorboard:
            self.tensorboard.close()
        return self.best | {"log": self.entries}
