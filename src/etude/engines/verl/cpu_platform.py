"""A plugin that lets verl take the CPU for its device, to dry-run a GPU configuration."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from verl.plugin.platform import PlatformBase
from verl.plugin.platform.platform_manager import PlatformRegistry


def _always(value: object = None) -> Any:
    return lambda *positional, **named: value


def _seed(self: object, seed: int) -> None:
    torch.manual_seed(seed)


# What verl asks of torch.cuda, whatever the device is.
_LIKE_CUDA = {
    "empty_cache": _always(),
    "get_device_name": _always("CPU"),
    "max_memory_allocated": _always(0),
    "max_memory_reserved": _always(0),
    "mem_get_info": _always((0, 0)),
    "memory_allocated": _always(0),
    "memory_reserved": _always(0),
    "manual_seed": torch.manual_seed,
    "manual_seed_all": torch.manual_seed,
}


@PlatformRegistry.register(platform="cpu")
class CpuPlatform(PlatformBase):  # type: ignore[misc]
    """The CPU, as a verl platform."""

    device_name = vendor_name = "cpu"
    device_module = SimpleNamespace(**vars(torch.cpu) | _LIKE_CUDA)

    # Given to Tensor.to, where a number would mean a GPU.
    current_device = _always("cpu")
    communication_backend_name = _always("gloo")
    device_count = _always(1)
    get_device_capability = _always((None, None))
    is_available = _always(True)
    # Chosen by name only, and never in place of a GPU that failed.
    is_platform_available = is_ipc_supported = _always(False)
    manual_seed = manual_seed_all = _seed
    nvtx_range = _always(nullcontext())
    ray_noset_envvars = _always([])
    ray_resource_name = _always("CPU")
    ray_resource_options = _always({})
    visible_devices_envvar = _always("CUDA_VISIBLE_DEVICES")
    cudart = empty_cache = profiler_start = profiler_stop = _always()
    set_allocator_settings = set_device = synchronize = _always()
