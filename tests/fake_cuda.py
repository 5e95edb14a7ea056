"""A CPU that poses as "cuda", so that the CUDA branches run without a GPU.

It refuses to mix devices, as CUDA does. The kernels, and autocast's rules, are still the CPU's.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from models.segmenter import files

CUDA = torch.device("cuda", 0)
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}


def get_fake_device(tensor):
    return getattr(tensor.untyped_storage(), "fake_device", "cpu")


def set_fake_device(result, device_type):
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor):
            tensor.untyped_storage().fake_device = device_type
    return result


class FakeCudaMode(TorchFunctionMode):
    def move(self, tensor, device, dtype=None, non_blocking=False, _=None):
        source = get_fake_device(tensor)
        target = device.type if device else source
        if (source == "cuda") == (target == "cuda"):
            return set_fake_device(tensor.to(dtype or tensor.dtype), source)
        return set_fake_device(tensor.to(dtype or tensor.dtype, copy=True), target)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        name = function.__self__.__name__ if name == "__get__" else name
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_gpu = any(get_fake_device(x) == "cuda" for x in tensors)
        if name in ("device", "is_cpu", "is_cuda") and on_gpu and function is not torch.device:
            return {"device": CUDA, "is_cpu": False, "is_cuda": True}[name]
        if name == "to" and len(tensors) > 1:
            return self.move(
                args[0], CUDA if get_fake_device(args[1]) == "cuda" else torch.device("cpu"), args[1].dtype
            )
        if name in ("to", "cpu"):
            kwargs.pop("copy", None)
            return self.move(args[0], *torch._C._nn._parse_to(*args[1:], *["cpu"] * (name == "cpu"), **kwargs))
        if name in ("numpy", "__array__", "pin_memory") and on_gpu:
            raise TypeError(f"{name} of a tensor on the GPU")
        if name == "histc" and on_gpu:  # the CPU's takes no integers
            return set_fake_device(args[0].double().histc(*args[1:]).to(args[0].dtype), "cuda")
        if name == "pin_memory":
            return set_fake_device(args[0].clone(), "pinned")
        on_cpu = [x for x in tensors if get_fake_device(x) != "cuda" and x.dim()]
        is_indexing = (
            name in ("__getitem__", "__setitem__") and get_fake_device(args[0]) == "cuda"
        )  # an index may be on the CPU
        if on_gpu and on_cpu and not is_indexing and name not in MAY_MIX:
            raise RuntimeError(f"{name} got tensors on the CPU and on the GPU")
        if kwargs.get("device") is not None and name != "_parse_to":
            on_gpu, kwargs["device"] = (
                (device := torch.device(kwargs["device"]).type) == "cuda",
                device.replace("cuda", "cpu"),
            )
        result = function(*args, **kwargs)
        return set_fake_device(result, "cuda") if on_gpu and name not in MAY_MIX else result


def install(monkeypatch, free_memory):
    gpu, autocast, scaler = FakeCudaMode(), torch.autocast, torch.GradScaler
    monkeypatch.setattr(torch, "autocast", lambda _, *args, **options: autocast("cpu", *args, **options))
    monkeypatch.setattr(torch, "GradScaler", lambda _, *args, **options: scaler("cpu", *args, **options))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_memory, free_memory))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a fake GPU")
    monkeypatch.setattr(files, "ThreadPoolExecutor", partial(ThreadPoolExecutor, initializer=gpu.__enter__))
    return gpu
