"""From objects to a JSON tree and a set of arrays. docs/saving.md lists the kinds of node."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from xxhash import xxh3_128

from kernax.model.means import Named
from kernax.saving.records import RECORDS, SPARSE, name_of

# Equal arrays of at least this size, such as a matrix that both a model and its posterior hold, are stored once.
_SHARED_BYTES = 1 << 12


def declared_fields(cls: type) -> list[str] | None:
    """The saved fields of a dataclass or named tuple; None for any other class, whose attributes are saved."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._fields) if issubclass(cls, tuple) and hasattr(cls, "_fields") else None


def _own_name(item: Any) -> str:
    name = getattr(item, "__name__", type(item).__name__)
    # The package tells a user's lambda from a library's, such as a network's default activation.
    return f"{item.__module__.partition('.')[0]}.{name}" if name == "<lambda>" else name


def _is_record(value: Any) -> bool:
    """Whether `value` is saved field by field."""
    cls = type(value)
    return declared_fields(cls) is not None or any(map(name_of, cls.__mro__))


class Encoder:
    """Walks objects, collecting what the tree refers to.

    Attributes:
        arrays: The arrays, by their key in the file.
        custom: The user's classes, functions and other objects, by the name under which the file refers to them.
        used: The names in `custom` that the tree needs.
    """

    def __init__(self, custom: Any):
        self.arrays: dict[str, np.ndarray] = {}
        self.custom: dict[str, Any] = {}
        self.used: set[str] = set()
        self._keys: dict[Any, str] = {}
        if not isinstance(custom, Mapping | list | tuple | set):
            custom = [] if custom is None else [custom]
        self.supplied = list(custom.items()) if isinstance(custom, Mapping) else [(_own_name(c), c) for c in custom]
        for name, item in self.supplied:
            if not isinstance(name, str):
                raise ValueError(f"custom's keys must be strings, got {name!r}.")
            if not _is_record(item):
                self._register(name, item)

    def encode(self, value: Any, path: str) -> Any:
        """The JSON node for `value`. `path` says where it is, for errors."""
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self._array(value, path)
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is Named:
            return str(value)
        if type(value) is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if type(value) in (list, tuple, set):
            items = [self.encode(item, f"{path}.{index}") for index, item in enumerate(value)]
            return items if type(value) is list else {type(value).__name__: items}
        if type(value) is dict:
            return {"dict": [[self.encode(k, path), self.encode(item, f"{path}.{k}")] for k, item in value.items()]}
        if isinstance(value, np.dtype):
            return {"dtype": value.str}
        if any(value is kind for kind in (float, np.float32, np.float64, jnp.float32, jnp.float64)):
            return {"dtype": np.dtype(value).str}
        if type(value).__name__ in SPARSE and type(value).__module__.startswith("scipy."):
            parts = self.encode((value.data, value.indices, value.indptr), path)
            return {"sparse": type(value).__name__, "parts": parts, "shape": list(map(int, value.shape))}
        if type(value) is np.random.RandomState:
            return {"random_state": self.encode(value.get_state(), path)}
        return self._record(value, path) if _is_record(value) else {"custom": self._opaque(value, path)}

    def _array(self, value: Any, path: str) -> Any:
        if not isinstance(value.dtype, np.dtype) or value.dtype.kind not in "biufMmUO" or np.ma.isMaskedArray(value):
            raise ValueError(f"Cannot save {path}: the format has no {type(value).__name__} of {value.dtype}.")
        array = np.asarray(value)
        node: dict[str, Any] = {"scalar": True} if isinstance(value, np.generic) else {}
        if array.dtype.kind in "UO":
            items = self.encode(array.ravel().tolist(), path)
            return node | {"items": items, "shape": list(array.shape), "text": array.dtype.kind == "U"}
        array = array.astype(array.dtype.newbyteorder("<"), copy=False)
        if array.dtype.kind in "Mm":
            node["view"], array = array.dtype.str, array.view(np.int64)
        if array.flags.fnc:
            # NumPy's sums depend on the layout, in their last bit.
            node["transposed"], array = True, array.T
        array = np.asarray(array, order="C")
        identity = fingerprint(array) if array.nbytes >= _SHARED_BYTES else len(self.arrays)
        key = self._keys.setdefault(identity, str(len(self.arrays)))
        self.arrays[key] = array
        return node | {"array": key}

    def _record(self, value: Any, path: str) -> Any:
        cls, name = type(value), name_of(type(value))
        if name is None and cls.__module__.partition(".")[0] == "kernax":
            raise ValueError(f"Cannot save {path}: {cls.__name__} is not part of the saved format.")
        if name is not None:
            fields = RECORDS[name].read(value)
        else:
            names = declared_fields(cls)
            fields = dict(vars(value)) if names is None else {field: getattr(value, field) for field in names}
        return {
            "class": name or {"custom": self._name(cls)},
            "fields": {field: self.encode(item, f"{path}.{field}") for field, item in fields.items()},
        } | ({} if (probe := getattr(value, "_probe", lambda: None)()) is None else {"probe": self.encode(probe, path)})

    def _opaque(self, value: Any, path: str) -> str:
        """The name of something that is not saved, and that `load` must be given."""
        kind = type(value).__name__
        if any(eqx.is_array(leaf) for leaf in jax.tree.leaves(value)):
            raise ValueError(f"Cannot save {path}: the arrays in this {kind} would be lost. Use an equinox.Module.")
        if not callable(value) and not any(value is item for item in self.custom.values()):
            raise ValueError(
                f"Cannot save {path}: the format has no {kind}. To save a reference to it, pass it in custom= "
                "to both save and load."
            )
        return self._name(value)

    def _name(self, item: Any) -> str:
        known = (name for name, other in self.custom.items() if other is item)
        name = next(known, None) or self._register(_own_name(item), item)
        self.used.add(name)
        return name

    def _register(self, name: str, item: Any) -> str:
        # Each use of a method makes a new object, which is equal to the last.
        if self.custom.setdefault(name, item) is not item and self.custom[name] != item:
            raise ValueError(
                f"Two different functions or classes are both called {name!r}. Tell them apart by passing "
                "custom={'one name': one, 'another': other} to both save and load."
            )
        return name


def fingerprint(array: np.ndarray) -> bytes:
    """The 128-bit XXH3 hash of a contiguous array's type, shape and contents."""
    digest = xxh3_128(f"{array.dtype.str}{list(array.shape)}".encode())
    digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.digest()
