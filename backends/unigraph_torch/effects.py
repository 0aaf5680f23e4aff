"""The parts of PyTorch that have effects, or read what no guard covers, by their prefixes."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from unigraph.backend import Cell
from unigraph_torch import private

_FILES = (
    *("torch.serialization.", "torch.jit._serialization.", "torch.hub.", "torchvision.io."),
    *("torch.utils.tensorboard.", "torch.distributed.checkpoint."),
    *("torch.PyTorchFileReader.", "torch.PyTorchFileWriter."),
    "torch.storage.TypedStorage.from_file.",
)
_TIMING = (
    *("torch.profiler.", "torch.utils.benchmark.", "triton.testing."),
    *("torch.cuda.synchronize.", "torch.cuda.streams.Event.elapsed_time."),
)
_OTHERS_PROGRESS = ("torch.futures.Future.done.", "torch.distributed.distributed_c10d.Store.")
_SEEDS = (
    *("torch.random.manual_seed.", "torch.random.seed."),
    *("torch.cuda.random.manual_seed", "torch.cuda.random.seed"),
)
_PRINT_OPTIONS = ("torch._tensor_str.printoptions.", "torch._tensor_str.set_printoptions.")
_MEMORY_STATISTICS = (
    f"{module}.memory.{name}"
    for module in ("torch.cuda", "torch.accelerator")
    for name in ("memory_", "max_memory_", "mem_get_info", "get_memory_info", "reset_")
)
_SENSORS = (
    f"torch.cuda.{name}."
    for name in ("utilization", "memory_usage", "device_memory_used", "temperature", "power_draw")
)

EFFECTFUL: Mapping[str, Cell | None] = MappingProxyType(
    {
        **dict.fromkeys((*_FILES, *_TIMING, *_OTHERS_PROGRESS, *_SEEDS, *_PRINT_OPTIONS)),
        **dict.fromkeys((*_MEMORY_STATISTICS, *_SENSORS)),
        "torch.autograd.profiler.": Cell("whether a profiler runs", private.is_profiling),
    }
)
