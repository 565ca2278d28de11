"""Device selection, hardware queries and batch size estimation."""

import ctypes
import platform
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.errors import BadInput
from harness.utils.precision import use_default_numerics

# With AVX-512, oneDNN doubles its speed and on AMD MKL does not.
MKL_IS_FASTEST = torch.backends.cpu.get_cpu_capability() == "AVX2"
# On a CPU, throughput saturates at this activation memory, or at a multiple of the weights' size.
_CPU_BATCH_BYTES, _WEIGHTS_FACTOR, _MAX_CPU_BATCH_BYTES = 256 * 2**20, 8, 2**30
_MAX_CUDA_BATCH_BYTES = 2**34  # a GPU is saturated by then
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_device(name: str | None) -> torch.device:
    if name is None or name.lower() == "auto":
        has_mps = torch.backends.mps.is_available()
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu")
    try:
        return torch.zeros(1, device=name.lower()).device
    except Exception as error:
        raise BadInput(f"the device '{name}' is unknown or not available here") from error


def get_hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(":")[2]
    return f"{name.strip()}, {device.type}, {torch.get_num_threads()} threads"


def get_environment(device: torch.device) -> dict[str, str]:
    return {
        "hardware": get_hardware_name(device),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "robustness-harness": version("robustness-harness"),
    }


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    pattern = "allocate memory|out of memory"  # only CUDA has an exception class for it
    return isinstance(error, RuntimeError) and bool(re.search(pattern, str(error)))


def has_bfloat16(device: torch.device) -> bool:
    """Whether `device` supports bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def synchronize_device(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    """Return the shortest duration of three calls, of which the first selects the kernels."""
    durations = []
    for _ in range(3):
        synchronize_device(device)
        start_time = time.perf_counter()
        function()
        synchronize_device(device)
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def estimate_batch_size(forward: Callable[[Tensor], Any], sample: Tensor) -> int:
    """Estimate from the memory that autograd saves for `sample`, a batch of one."""
    saved: dict[int, Tensor] = {}

    def record_tensor(tensor: Tensor) -> None:
        """Return None to autograd: a saved output would form a reference cycle with its graph."""
        saved[tensor.untyped_storage().data_ptr()] = tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda packed: packed)
    with suppress(Exception), torch.enable_grad(), hooks:
        forward(sample.clone().requires_grad_())
    # Weights are frozen, and do not grow with the batch. Without a gradient, nothing is saved.
    weight_bytes = sum(tensor.nbytes for tensor in saved.values() if not tensor.requires_grad)
    activation_bytes = sum(tensor.nbytes for tensor in saved.values() if tensor.requires_grad)
    saved.clear()
    bytes_per_sample = (activation_bytes or 200 * sample.nbytes) + 8 * sample.nbytes
    max_bytes = min(max(_CPU_BATCH_BYTES, _WEIGHTS_FACTOR * weight_bytes), _MAX_CPU_BATCH_BYTES)
    if sample.is_cuda:
        torch.cuda.empty_cache()  # or the memory of an earlier model would count as used
        max_bytes = min(torch.cuda.mem_get_info(sample.device)[0] // 4, _MAX_CUDA_BATCH_BYTES)
        return 1 << (max(1, min(1024, max_bytes // bytes_per_sample)).bit_length() - 1)
    if sample.is_mps:
        max_bytes = torch.mps.recommended_max_memory() // 6
    return max(1, min(512, max_bytes // bytes_per_sample))


@cache
def retain_freed_memory() -> None:
    """Make glibc reuse freed memory for the rest of the process, to avoid page faults."""
    if platform.libc_ver()[0] == "glibc":
        # By default each large tensor is a new mmap, which the kernel zeroes page by page.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 256 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)


@contextmanager
def configure_runtime() -> Iterator[None]:
    """Use IEEE float32 in the block, and `retain_freed_memory`."""
    retain_freed_memory()
    with use_default_numerics():
        yield
