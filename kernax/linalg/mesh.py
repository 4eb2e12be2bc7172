"""Sharing work among the devices of a mesh, on one host or several. A mesh of None is the default device alone.

With several hosts, every process makes the same calls on the same data, and each receives the whole result.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kernax.arrays import Array

_AXIS = "devices"


def mesh_field() -> Any:
    """Declare a solver's `mesh`: None, or a `jax.sharding.Mesh` of any shape, whose devices are taken as one row."""
    return eqx.field(default=None, static=True, converter=_as_row)


def without_mesh(owner: Any) -> dict[str, Any]:
    """The state to pickle, for an object that may have a `mesh`. Devices belong to one process."""
    return {name: None if name == "mesh" else value for name, value in vars(owner).items()}


def _as_row(mesh: Any) -> Mesh | None:
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, such as Mesh(jax.devices(), 'devices'), got {mesh!r}.")
    return Mesh(mesh.devices.ravel(), (_AXIS,))


def device_count(mesh: Mesh | None) -> int:
    """How many devices share the work."""
    return 1 if mesh is None else mesh.size


def sum_over_devices(function: Callable[[Any, Any], Any], mesh: Mesh | None, shared: Any, split: Any) -> Any:
    """Σ function(shared, piece) over the devices, each of which gets the sum. Call it under `jit`; it differentiates.

    A device's piece is its equal share of the leading axis of every leaf of `split`.
    """
    if mesh is None:
        return function(shared, split)
    axes = _in_use(mesh).axis_names
    return _on_devices(lambda *args: lax.psum(function(*args), axes), mesh, PartitionSpec(), shared, split)


def keep_on_devices(function: Callable[[Any, Any], Any], mesh: Mesh | None, shared: Any, split: Any) -> Any:
    """Like `sum_over_devices`, but each result stays on its device, as its share of the leading axis of a `split`."""
    if mesh is None:
        return function(shared, split)
    return _on_devices(function, mesh, PartitionSpec(_in_use(mesh).axis_names), shared, split)


def agreed(array: Array, mesh: Mesh | None) -> Array:
    """The mean of the devices' copies. A card adds scattered terms in any order, so theirs differ in the last bit."""
    return sum_over_devices(lambda array, _: array, mesh, array, None) / device_count(mesh)


def on_every_device(tree: Any, mesh: Mesh | None) -> Any:
    """Under `jit`, have every device compute and keep `tree`, so that later calls need not send it."""
    return tree if mesh is None else lax.with_sharding_constraint(tree, NamedSharding(_in_use(mesh), PartitionSpec()))


def _in_use(mesh: Mesh) -> Any:
    """Inside `jax.set_mesh`, JAX takes the same devices only under that mesh's names."""
    current = jax.sharding.get_abstract_mesh()
    if not current.empty and current.size != mesh.size:
        raise ValueError(f"The solver's mesh has {mesh.size} devices, but that of jax.set_mesh has {current.size}.")
    return mesh if current.empty else current


def _on_devices(function: Callable, mesh: Mesh, result: PartitionSpec, shared: Any, split: Any) -> Any:
    used = _in_use(mesh)
    if used.explicit_axes:
        split = jax.sharding.reshard(split, PartitionSpec(used.explicit_axes))
    inputs = PartitionSpec(), PartitionSpec(used.axis_names)
    # With check_vma, every loop in every kernel would have to declare which of its values vary between devices.
    return jax.shard_map(function, mesh=used, in_specs=inputs, out_specs=result, check_vma=False)(shared, split)
