"""What the device can hold."""

from pathlib import Path

import jax
import psutil

# Needs below this are met without asking the system.
_SMALL_BYTES = 1 << 26

# (limit, usage, reclaimable entry of memory.stat) for cgroups v2 and v1.
_CGROUPS = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
)


def on_cpu() -> bool:
    """Whether JAX computes on the CPU."""
    return jax.default_backend() == "cpu"


def free_memory() -> int:
    """Bytes that the default device can still allocate, within the container's limit if there is one."""
    if not on_cpu():
        stats = jax.local_devices()[0].memory_stats()
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return min([psutil.virtual_memory().available, *_container_room(Path("/sys/fs/cgroup"))])


def _container_room(root: Path) -> list[int]:
    room = []
    for limit_file, usage_file, reclaimable in _CGROUPS:
        path = root / limit_file
        if path.exists() and (limit := path.read_text().strip()) != "max":
            stat = dict(line.split() for line in path.with_name("memory.stat").read_text().splitlines())
            room.append(int(limit) - int((root / usage_file).read_text()) + int(stat[reclaimable]))
    return room


def fits_in_memory(needed: float) -> bool:
    """Whether `needed` more bytes can be allocated."""
    return needed < _SMALL_BYTES or needed <= free_memory()


class TooLargeError(MemoryError, ValueError):
    """A job refused before it allocates, because it would not fit in memory."""


def require_memory(needed: float, job: str, remedy: str) -> None:
    """Refuse a job that would not fit."""
    if not fits_in_memory(needed):
        raise TooLargeError(
            f"{job} needs {needed / 1e9:,.1f} GB of memory, and {free_memory() / 1e9:,.1f} GB is free. {remedy}"
        )
