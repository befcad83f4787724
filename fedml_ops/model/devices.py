"""The processor that computes: its name, its memory, and kernels that repeat to the last bit."""

import os
import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedml_ops.common.errors import InputError
from fedml_ops.serving.placement import Placement, memory_bytes

_SHARE_FOR_WEIGHTS = 0.3
"""Of a CPU's memory. Training holds rounded copies of the weights too, and activations."""


def for_training(device: str) -> Placement:
    """Raises `InputError` if `cuda` is asked for and cannot be had."""
    if device == "cuda" and not torch.cuda.is_available():
        reason = unused_gpu() or "Use a machine with an NVIDIA GPU."
        raise InputError(
            f"The device is cuda, but torch finds no GPU. {reason} Or set `device: cpu`, under "
            "`training` or in the site file."
        )
    found = Placement(device).torch_device
    return Placement(found.type, _SHARE_FOR_WEIGHTS * memory_bytes())


def unused_gpu() -> str | None:
    """Why torch cannot use this machine's GPU, with the fix. None if it can, or there is none."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.cuda.is_available() or is_hidden or not shutil.which("nvidia-smi"):
        return None
    if torch.version.cuda is None:
        return (
            f"This machine has an NVIDIA driver, but torch {torch.__version__} is a build for "
            "CPUs. Install a CUDA build of torch."
        )
    return (
        f"This machine has an NVIDIA driver, but torch cannot start CUDA {torch.version.cuda} on "
        "it. Check that nvidia-smi lists a GPU; then upgrade the driver, or install a build of "
        "torch for the CUDA version that it shows."
    )


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name} ({card.total_memory / 1e9:.0f} GB)"
    file = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", file.read_text() if file.exists() else "", re.M)
    cpu = named[1] if named else platform.machine()
    return f"CPU, {cpu} (threads: {torch.get_num_threads()}, {memory_bytes() / 1e9:.0f} GB)"


def is_bounded(device: torch.device) -> bool:
    """Whether running out of its memory is an error that can be caught."""
    return device.type == "cuda"


def peak_gpu_memory_mb(device: torch.device) -> float | None:
    """The most that this process has held, to the nearest 10 MB. None for a CPU."""
    if device.type != "cuda":
        return None
    return round(torch.cuda.max_memory_reserved(device) / 1e6, -1)


def free_gpu_memory(device: torch.device) -> None:
    """Also has `peak_gpu_memory_mb` count from now on."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


@contextmanager
def repeatable_kernels(device: torch.device) -> Iterator[None]:
    """A GPU's quickest attention divides its sums by the batch's size, and adds in any order."""
    if device.type != "cuda":
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Or older torch refuses.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            yield
    finally:
        torch.use_deterministic_algorithms(before)
