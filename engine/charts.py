"""Charts, which need matplotlib."""

import io
from collections.abc import Callable
from typing import Any

from .cli import TOOLS_HINT
from .output_directory import OutputDirectory


def write_chart(
    output_directory: OutputDirectory, name: str, inches: tuple[float, float], draw: Callable[[Any], None]
) -> bool:
    """Write the matplotlib figure that `draw` fills. Return False if matplotlib is not installed."""
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError:
        print(f"{name} needs matplotlib. {TOOLS_HINT}")
        return False
    figure = Figure(inches, layout="constrained")
    draw(figure)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    output_directory.write(name, buffer.getvalue())
    return True
