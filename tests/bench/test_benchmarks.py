"""The benchmarks still run. Their times are never checked here."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch

import gfss
import predict
import train_base
from bench import (
    baselines,
    domains,
    everyday,
    features,
    gpu,
    host_cost,
    operators,
    scribbles,
    speed,
    ssformer_speed,
    timing,
)
from engine.labels.formats import read_split_directories
from models import Segmenter
from models.segmenter import checkpoint
from tests.helpers import ROOT, write_ade20k


def run_benchmark(main, flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bench", *flags.split()])
    main()
    return capsys.readouterr().out


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_ssformer_step_dispatches_no_more_operators_than_timms(device):
    """On the meta device, it also shows that the step never reads a value, and so never waits for a GPU."""
    steps = host_cost.build_ssformer_steps(device, size=64, batch=2)
    for step in steps:
        step()
    expected, actual = map(operators.count_operators, steps)
    assert 500 < actual <= expected


def test_file_benchmark_runs_without_the_network(voc, monkeypatch, capfd):
    assert run_benchmark(speed.main, f"files {voc} --rounds 1", monkeypatch, capfd).count("x |") == 3


def test_feature_benchmark_prints_every_row(base_checkpoint, custom_dataset, voc, monkeypatch, capsys):
    for name, source in {"support-0": "val", "query": "train"}.items():
        shutil.copytree(custom_dataset / source, custom_dataset / name)
    monkeypatch.setitem(checkpoint.SHIPPED_MODELS, "dinov2", base_checkpoint)
    monkeypatch.setattr(features, "LARGE_SIZE", (300, 200))
    monkeypatch.setattr(features, "time_script", lambda *_: (1, 1))  # a new process would not have the tiny models
    flags = f"features {custom_dataset} {voc} --enc dinov2 --rounds 1 --parts calls commands bands labels tuning"
    assert run_benchmark(speed.main, flags, monkeypatch, capsys).count("x |\n") == 5 + 9 + 1 + 4 + 1


def test_upernet_benchmark_prints_every_row(tiny_models, monkeypatch, capsys):
    assert (
        run_benchmark(speed.main, "upernet --enc resnet34 --sizes 64 --rounds 1", monkeypatch, capsys).count("x |") == 2
    )


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_time_script_measures_memory_and_raises_on_failure():
    assert timing.time_script(["table.py", "--help"], ".")[1] > 0.1  # GB; torch alone takes more
    with pytest.raises(OSError, match="no file or directory"):
        timing.time_script(["predict.py", "nowhere"], ".")


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_ssformer_benchmark_prints_each_peer(tmp_path, monkeypatch, capsys):
    write_ade20k(tmp_path / "datasets")
    printed = run_benchmark(speed.main, "ssformer --size 64 --classes 3 --rounds 1", monkeypatch, capsys)
    assert [printed.count(f": {peer} |") for peer in ssformer_speed.PEERS] == [3, 3, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_gpu_benchmark_prints_every_row(tiny_models, monkeypatch, capsys):
    def in_this_process(command, *_):  # where the models are tiny
        script, *flags = command
        if script == "gfss.py":
            gfss.main([*flags, "--steps=2", "--runs=1"])
        else:
            train_base.main([*flags, "--steps=2"])
        return 1, 1

    def without_torchrun(command, **_):
        predict.main(command[command.index(str(ROOT / "predict.py")) + 1 :])

    monkeypatch.setattr(gpu, "time_script", in_this_process)
    monkeypatch.setattr(gpu, "subprocess", SimpleNamespace(run=without_torchrun, DEVNULL=subprocess.DEVNULL))

    def tiny_timm(name, features_only=False, **settings):
        if features_only:
            sizes = {"embed_dim": 32, "depths": (2, 1, 2, 1), "num_heads": (1, 2, 4, 8), "features_only": True}
            return create_model("swin_tiny_patch4_window7_224", **sizes, **settings)
        return create_model("vit_small_patch14_dinov2", embed_dim=64, depth=1, num_heads=1, **settings)

    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", tiny_timm)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    printed = run_benchmark(gpu.main, f"--small --device cpu --against {ROOT}", monkeypatch, capsys)
    assert printed.count("x |") == 11 and printed.count("a second |") == 3 and "a scribble to its mask" in printed


def test_domain_benchmark_matches_uncached_scores_and_resumes(
    base_checkpoint, custom_dataset, tiny_resnet, monkeypatch, capsys
):
    monkeypatch.setattr(baselines, "PROBE_STEPS", 5)
    monkeypatch.setattr(baselines, "TREE_PIXELS", 300)
    monkeypatch.setattr(domains, "CORRECTION_ROUNDS", 1)
    for name, source in {"support-0": "val", "strokes-0": "val", "query": "train"}.items():
        shutil.copytree(custom_dataset / source, custom_dataset / name)
    flags = f"{custom_dataset} --kinds support rounds --ckpt {base_checkpoint} --everyday {custom_dataset}/val/images"
    printed = run_benchmark(domains.main, flags, monkeypatch, capsys)
    _, classes, (supports, queries), _ = read_split_directories([custom_dataset / "val", custom_dataset / "train"])
    model = Segmenter.load(base_checkpoint)
    domains.replace_classes(model, [x.load_image() for x in supports], [x.load_labels() for x in supports], classes)
    ious = domains.compute_ious(
        [x.load_labels() for x in queries], [np.array(model.predict(x.load_image())) for x in queries], 8
    )
    assert f"| support | default | {np.mean(ious):.1f} |" in printed and printed.count("| rounds |") == 6
    monkeypatch.setattr(domains, "run_trial", lambda *_: pytest.fail("it was not remembered"))
    assert run_benchmark(domains.main, flags, monkeypatch, capsys) == printed


def test_add_corrections_draws_along_the_error_skeleton():
    target = np.zeros((100, 200), np.uint8)
    target[40:61, 20:180] = 1
    target[38:63, 85:115] = 1
    painted = scribbles.add_corrections(np.full_like(target, 255), target, np.zeros_like(target))
    rows, columns = np.nonzero(painted == 1)
    assert set(np.unique(painted)) == {1, 255} and abs(rows.mean() - 50) < 2 and 28 <= np.ptp(columns) <= 33


def test_everyday_benchmark_prints_both_methods(base_checkpoint, voc, monkeypatch, capsys):
    monkeypatch.setattr(everyday, "MIN_PIXELS", 100)
    assert run_benchmark(everyday.main, f"{voc} --ckpt {base_checkpoint}", monkeypatch, capsys).count("% |") == 4
