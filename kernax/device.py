"""What the device can hold."""

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

# Needs below this are met without asking the system.
_SMALL_BYTES = 1 << 26

# What a card is taken to hold when its allocator keeps no count, as XLA_PYTHON_CLIENT_ALLOCATOR=platform does not.
_UNREPORTED_BYTES = 8 << 30

# Linux ends a process at 65,530 memory maps, and one job's programs can take a thousand.
_MOST_MAPS = 45_000

# For cgroups v2 and v1: the folder, the files of the limit and the usage, and the entries of memory.stat that the
# kernel frees on demand.
_CGROUP_2 = "", "memory.max", "memory.current", ("inactive_file", "active_file", "slab_reclaimable")
_CGROUP_1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")


def default_device() -> Any:
    """Where JAX now computes. `jax.default_device` may name a device or a platform."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if hasattr(chosen, "platform") else jax.local_devices(backend=chosen)[0]


def on_cpu() -> bool:
    """Whether JAX computes on the CPU."""
    return default_device().platform == "cpu"


@functools.cache
def host_device() -> Any:
    """JAX's CPU, or None if JAX_PLATFORMS leaves it out."""
    with contextlib.suppress(RuntimeError):
        return jax.local_devices(backend="cpu")[0]
    return None


def free_memory() -> int:
    """Bytes that the default device can still allocate, within any limit on its container, job or service."""
    if on_cpu():
        return min([psutil.virtual_memory().available, *_cgroup_room(Path("/"))])
    return card_memory() - (default_device().memory_stats() or {}).get("bytes_in_use", 0)


def card_memory() -> int:
    """Bytes that JAX may use on a default device that is not the CPU."""
    return (default_device().memory_stats() or {}).get("bytes_limit", _UNREPORTED_BYTES)


def _cgroup_room(root: Path) -> Iterator[int]:
    """What each limit leaves, from the process's own control group up. psutil sees only the whole machine."""
    for line in (_words(root / "proc/self/cgroup", "\n")) or ["0::/", "1:memory:/"]:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, reclaimable = _CGROUP_1 if controllers else _CGROUP_2
        # A container may see its own group at the top, under the name that it has outside.
        for folder in (own := Path(group.lstrip("/")), *own.parents):
            folder = root / "sys/fs/cgroup" / mount / folder
            if (limit := _words(folder / limit_file)) and limit != ["max"]:
                stat = _words(folder / "memory.stat")
                cached = sum(int(size) for name, size in itertools.pairwise(stat) if name in reclaimable)
                yield int(limit[0]) - max(sum(map(int, _words(folder / usage_file))) - cached, 0)


def _words(path: Path, separator: str | None = None) -> list[str]:
    """The words of a file, or none if the system does not offer it."""
    try:
        return list(filter(None, path.read_text().split(separator)))
    except OSError:
        return []


@functools.lru_cache(maxsize=1024)
def make_room_to_compile(job: Hashable) -> None:
    """Before a new kind of job, have JAX drop its programs if they have taken most of the process's memory maps."""
    with contextlib.suppress(OSError), Path("/proc/self/maps").open("rb") as maps:
        if sum(1 for _ in maps) > _MOST_MAPS:
            jax.clear_caches()
            make_room_to_compile.cache_clear()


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
