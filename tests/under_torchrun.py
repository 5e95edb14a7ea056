"""Runs a script with tiny models in each of torchrun's processes: SCRIPT STEP_OR_IMAGE_TO_CRASH_AT FLAGS..."""

import importlib
import os
import sys
from pathlib import Path

from engine.photos import outputs, pipeline
from engine.train import log, matcher, steps
from models import pixel_head, swin, vit
from tests.helpers import TINY, TINY_SWIN

if __name__ == "__main__":
    name, fatal_step, *flags = sys.argv[1:]
    vit.SIZES.update(TINY)
    swin.SIZES["swin-t"] = TINY_SWIN
    matcher.ROUND_COUNT, matcher.SETS_PER_ROUND, matcher.STEP_COUNT = 2, 3, 30
    log.write_chart = lambda *_: True
    seed_step = steps.seed_step
    steps.seed_step = lambda seed, step: os._exit(3) if step == int(fatal_step) else seed_step(seed, step)
    pixel_head.SAMPLE_COUNT, pixel_head.STEP_COUNT = 3000, 80
    pipeline.IMAGES_PER_ROUND = 2
    render = outputs.Renderer.render_outputs
    outputs.Renderer.render_outputs = lambda *args: os._exit(3) if args[1].name == fatal_step else render(*args)
    importlib.import_module(name).main(flags)

    # One that outlived the run could abort the process as Python shuts down, now and then.
    threads = [name.read_text() for name in Path("/proc/self/task").glob("*/comm")]
    assert not any("gloo" in name for name in threads), threads
