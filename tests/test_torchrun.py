import argparse
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from engine import distributed
from engine.files import JOURNAL, read_json
from engine.photos.formats import FORMATS
from tests.helpers import ROOT, get_losses, have_equal_weights

NEVER = -1


def run_torchrun(script, flags, crash_at=NEVER, count=2):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", "--standalone"]
    command += ["--local-addr=127.0.0.1", "-m", "tests.under_torchrun", script, str(crash_at), *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert (done.returncode == 0) == (crash_at == NEVER), done.stderr
    return done.stdout


def assert_resume_is_exact(script, flags, crash_at):
    printed = run_torchrun(script, f"{flags} --out whole")
    run_torchrun(script, f"{flags} --out broken", crash_at)
    assert Path("broken/last.pt").exists() and not Path("broken/results.json").exists()
    run_torchrun(script, f"{flags} --out broken --resume")
    assert have_equal_weights("whole/last.pt", "broken/last.pt") and have_equal_weights(
        "whole/best.pt", "broken/best.pt"
    )
    assert printed.count("Writing to") == 1 and "2 processes" in printed
    return read_json(Path("whole/results.json"))


def test_two_processes_train_the_base_model_that_one_does(run_train_base):
    Path("seven.txt").write_text("\n".join(f"train_0{i}" for i in range(7)))  # the last batch is shared unevenly
    flags = "--size 112 --epochs 2 --batch 4 --lr 0.05 --train-list seven.txt --device cpu --precision fp32"
    two, one = assert_resume_is_exact("train_base", flags, crash_at=3), run_train_base(f"{flags} --out one")
    torch.testing.assert_close(torch.load("whole/last.pt")["state"], torch.load("one/last.pt")["state"])
    assert get_losses(two) == pytest.approx(get_losses(one), rel=1e-4)
    assert two["iou"] == pytest.approx(one["iou"], abs=0.05)


def test_two_processes_train_ssformer_and_score_what_they_save(run_ssformer, custom_dataset):
    flags = (
        f"--enc swin-t --size 64 --batch 4 --accumulate 2 --steps 4 --data folder --root {custom_dataset} --device cpu"
    )
    results = assert_resume_is_exact("ssformer_train", f"{flags} --precision fp32", crash_at=3)
    assert run_ssformer("--eval --ckpt whole/best.pt")["iou"] == pytest.approx(results["iou"], abs=0.05)


def run_without_launcher(flags, crash_at=NEVER):
    """With no launcher above both, which would end one when the other fails. Returns their exit codes and errors."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    shared = {"PYTHONPATH": str(ROOT), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "tests.under_torchrun", "predict", str(crash_at), *flags.split()]
    both = [subprocess.Popen(command, env=os.environ | shared | {"RANK": x}, stderr=subprocess.PIPE) for x in "01"]
    try:
        errors = [process.communicate(timeout=120)[1].decode() for process in both]
    finally:
        for process in both:
            process.kill()
    return [process.returncode for process in both], errors


def read_output_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != JOURNAL)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_two_processes_write_the_directory_that_one_does(base_checkpoint, custom_dataset):
    flags = f"{custom_dataset}/train/images --support {custom_dataset}/val --ckpt {base_checkpoint}"
    flags += f" --device cpu --format {','.join(FORMATS)}"
    alone = run_torchrun("predict", f"{flags} --out one", count=1)
    together = run_torchrun("predict", f"{flags} --out two")
    assert len(read_output_files("one")) == 5 * 10 + 7 and read_output_files("two") == read_output_files("one")
    assert together.count("held-out IoU") == alone.count("held-out IoU") == 1


@pytest.mark.parametrize("crashing_rank", [0, 1])
def test_killed_process_ends_its_peer_and_job_resumes_at_another_world_size(
    base_checkpoint, run_predict, custom_dataset, crashing_rank
):
    flags = f"{custom_dataset}/train/images --ckpt {base_checkpoint} --device cpu --precision fp32 --format objects"
    codes, _ = run_without_launcher(f"{flags} --out broken", crash_at=6 + crashing_rank)
    assert codes[crashing_rank] == 3 and codes[1 - crashing_rank] == 1
    finished = Path("broken/masks/1.png").stat()
    assert not Path(f"broken/masks/{6 + crashing_rank}.png").exists()
    if crashing_rank:
        run_torchrun("predict", f"{flags} --out broken", count=3)
    else:
        run_predict(f"{flags} --out broken")
    assert read_output_files("broken") == read_output_files(run_predict(f"{flags} --out whole"))
    assert Path("broken/masks/1.png").stat().st_mtime_ns == finished.st_mtime_ns


def test_read_error_in_another_process_fails_only_its_image(base_checkpoint, custom_dataset):
    (custom_dataset / "train/images/1.png").write_bytes(b"not a photo")
    codes, errors = run_without_launcher(
        f"{custom_dataset}/train/images --ckpt {base_checkpoint} --device cpu --out out"
    )
    assert codes == [1, 0] and "1 of 10 images were not done" in errors[0] and "1.png cannot be read" in errors[0]
    assert len(list(Path("out/masks").iterdir())) == 9


def test_error_in_main_process_ends_its_peer():
    codes, errors = run_without_launcher("nowhere --device cpu")
    assert codes == [1, 1] and "no file or directory nowhere" in errors[0]


@pytest.mark.parametrize(
    ("given", "trains", "taken", "backend"),
    [("cuda", False, "cuda:1", "gloo"), ("cuda:0", False, "cuda:0", "gloo"), ("cuda", True, "cuda:5", "nccl")],
)
def test_predicting_processes_share_gpus_round_robin(monkeypatch, given, trains, taken, backend):
    calls = []
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_RANK", "5")
    monkeypatch.setattr(distributed, "select_device", torch.device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(distributed.dist, "init_process_group", lambda name, **_: calls.append(name))
    monkeypatch.setattr(distributed.dist, "destroy_process_group", lambda: None)
    args = argparse.Namespace(device=given)
    with distributed.init_distributed(args, trains):
        assert args.device == taken and calls == [torch.device(taken), backend]


def test_shard_batch_is_even(monkeypatch):
    monkeypatch.setattr(distributed, "get_world_size", lambda: 3)
    monkeypatch.setattr(distributed, "get_rank", lambda: 1)
    assert distributed.shard_batch(list("abcde")) == ["b", "e"] and distributed.shard_batch(list("abcd")) == ["b"]
    assert distributed.shard_batch(["a"]) == ["a"] and distributed.shard_batch(list("abcd"), min_size=2) == ["b", "a"]
    with pytest.raises(ValueError, match=r"world size \(3\), got 8"):
        distributed.check_batch_size(8)
