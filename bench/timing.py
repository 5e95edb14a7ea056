"""Timers, memory measurement and the Markdown table that the benchmarks print."""

import ctypes
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from models.segmenter.network import EncoderDecoder

ROOT = Path(__file__).parent.parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
LR = 6e-5
PROC_STATUS = Path("/proc/self/status")


def measure_seconds(function: Callable[[], object]) -> float:
    def read_clock() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    start_time = read_clock()
    function()
    return read_clock() - start_time


def time_interleaved(*functions: Callable[[], object], rounds: int) -> list[float]:
    """Return each function's median time over `rounds`, after one warm-up round. Interleaving cancels load changes."""
    times = [[measure_seconds(function) for function in functions] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:])]


def build_training_step(module: torch.nn.Module, compute_loss: Callable[[], torch.Tensor]) -> Callable[[], None]:
    """Return one AdamW step of `module` on the loss that `compute_loss` returns."""
    parameters = [parameter for parameter in module.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, LR, fused=True)

    def step() -> None:
        compute_loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def build_peer_step(
    model: EncoderDecoder, peer: torch.nn.Module, compute_loss: Callable[[], torch.Tensor]
) -> Callable[[], None]:
    """Return a step of `peer` as it is usually written: wholly under autocast, in the precision of `model`."""

    def compute_loss_under_autocast() -> torch.Tensor:
        with model.autocast(model.device):
            return compute_loss()

    return build_training_step(peer, compute_loss_under_autocast)


def parse_peak_memory(status: str) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e9


def measure_peak_memory(function: Callable[[], object], device: torch.device) -> float:
    """Return the peak GB that `function` adds: allocated on a GPU, or resident on a CPU (Linux only)."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        allocated = torch.cuda.memory_allocated(device)
        function()
        return (torch.cuda.max_memory_allocated(device) - allocated) / 1e9

    ctypes.CDLL(None).malloc_trim(0)  # memory that the allocator has kept would hide the work's own
    Path("/proc/self/clear_refs").write_text("5")
    resident = parse_peak_memory(PROC_STATUS.read_text())
    function()
    return parse_peak_memory(PROC_STATUS.read_text()) - resident


def time_script(command: list[str], directory: str, checkout: Path = ROOT) -> tuple[float, float]:
    """Run a script of `checkout` in `directory`. Return its seconds, with start-up, and its peak GB (Linux only)."""
    code = "import atexit, runpy, sys; atexit.register(lambda: print(open('/proc/self/status').read()));"
    code += f"sys.argv.pop(0); sys.path[0] = {str(checkout)!r}; runpy.run_path(sys.argv[0], run_name='__main__')"
    arguments = [sys.executable, "-c", code, str(checkout / command[0]), *command[1:]]
    start_time = time.perf_counter()
    completed = subprocess.run(arguments, cwd=directory, capture_output=True, text=True)
    if completed.returncode:
        raise OSError(f"{command[0]} failed:\n{completed.stderr}")
    return time.perf_counter() - start_time, parse_peak_memory(completed.stdout)


def print_header(baseline: str) -> None:
    print(f"\n| Work | {baseline} | Ours | Ratio |\n|---|---|---|---|", flush=True)


def format_number(x: float) -> str:
    return f"{x:,.0f}" if x >= 100 else f"{x:#.3g}"


def print_row(title: str, baseline: float, segshot: float, unit: str = "s") -> None:
    cells = " | ".join(f"{format_number(x)} {unit}" for x in (baseline, segshot))
    print(f"| {title} | {cells} | {format_number(baseline / segshot)}x |", flush=True)
