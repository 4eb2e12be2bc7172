"""From a JSON tree back to objects. The tree is untrusted: its names are only ever keys of tables given here."""

import dataclasses
import inspect
import pkgutil
import re
from typing import Any

import numpy as np

from kernax.model import Ridge
from kernax.model.means import as_mean
from kernax.saving.encode import declared_fields
from kernax.saving.records import RECORDS, SPARSE, Record, class_named


class Decoder:
    """Builds objects from the file's arrays and the user's classes and functions. A bad node raises."""

    def __init__(self, arrays: dict[str, np.ndarray], custom: dict[str, Any]):
        self.arrays, self.custom = arrays, custom
        self.probes: list[tuple[Any, np.ndarray]] = []

    def code_is_unchanged(self) -> bool:
        """Whether the user's code in each fit gives what it gave when the fit was saved."""
        pairs = ((fit._probe(), saved) for fit, saved in self.probes)
        return all(
            np.allclose(now, saved, rtol=1e-4, atol=1e-6 * np.abs(np.nan_to_num(saved)).max(), equal_nan=True)
            for now, saved in pairs
        )

    def decode(self, node: Any) -> Any:
        """The object that a node describes."""
        match node:
            case None | bool() | int() | float() | str():
                return node
            case list():
                return [self.decode(item) for item in node]
            case {"tuple": list(items)}:
                return tuple(self.decode(items))
            case {"set": list(items)}:
                return set(self.decode(items))
            case {"dict": list(pairs)}:
                return dict(self.decode(pairs))
            case {"float": "nan" | "inf" | "-inf" as text}:
                return float(text)
            case {"dtype": str(code)}:
                return _dtype(code)
            case {"array": str()} | {"items": list()}:
                array = self._array(node) if "array" in node else self._items(node)
                return array[()] if node.get("scalar") else array
            case {"sparse": str(name), "parts": parts, "shape": list(shape)}:
                matrix = pkgutil.resolve_name(SPARSE[name])(self.decode(parts), shape=tuple(shape))
                # SciPy's compiled code trusts the indices.
                matrix.check_format(full_check=True)
                return matrix
            case {"random_state": state}:
                return _random_state(self.decode(state))
            case {"custom": str(name)}:
                return self.custom[name]
            case {"class": str(name), "fields": dict(fields)}:
                built = self._record(class_named(name), fields, RECORDS[name])
                if "probe" in node:
                    self.probes.append((built, self.decode(node["probe"])))
                return built
            case {"class": {"custom": str(name)}, "fields": dict(fields)}:
                if not isinstance(self.custom[name], type):
                    raise ValueError(f"{name!r} is a class in the file, but not in custom=")
                return self._record(self.custom[name], fields)
        raise ValueError(f"it holds the unknown entry {str(node)[:60]}")

    def _array(self, node: dict) -> np.ndarray:
        array = self.arrays[node["array"]]
        array = array.view(_dtype(node["view"])) if "view" in node else array
        return array.T if node.get("transposed") else array

    def _items(self, node: dict) -> np.ndarray:
        array = np.fromiter(self.decode(node["items"]), object).reshape(node["shape"])
        return array.astype(str) if node["text"] else array

    def _record(self, cls: type, nodes: dict[str, Any], record: Record | None = None) -> Any:
        paths = {} if record is None else record.paths()
        _check_fields(cls, list(nodes), declared_fields(cls) if record is None or record.is_open else list(paths))
        fields = {name: self.decode(node) for name, node in nodes.items()}
        if record is not None and record.build is not None:
            return record.build(**fields)
        fields = {paths.get(name, name): value for name, value in fields.items()}
        if issubclass(cls, tuple):
            return cls(**fields)
        # Past the constructor, which may take other arguments, and which would refuse a batch of models.
        instance: Any = object.__new__(cls)
        # What a record leaves out, such as a factor or a mesh, has its default.
        defaults = (
            {field.name: field.default for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}
        )
        for name, value in (defaults | fields).items():
            object.__setattr__(instance, name, value)
        if isinstance(instance, Ridge):
            object.__setattr__(instance, "mean", as_mean(instance.mean))
        return instance


def _random_state(state: tuple) -> np.random.RandomState:
    # NumPy's compiled code trusts the position.
    if not 0 <= state[2] <= len(state[1]) == 624:
        raise ValueError("it holds an impossible random state")
    generator = np.random.RandomState(0)
    generator.set_state(state)
    return generator


def _dtype(code: str) -> np.dtype:
    if not re.fullmatch(r"[<|]([biufMmU]\d{1,6}(\[\w+\])?|O)", code):
        raise ValueError(f"it holds the unknown dtype {code[:20]!r}")
    return np.dtype(code)


def _check_fields(cls: type, names: list[str], expected: list[str] | None) -> None:
    if expected is not None and set(names) != set(expected):
        raise ValueError(f"its {cls.__name__} has the fields {names}, but the class has {expected}")
    if expected is None:
        # An attribute of the file's choosing must not hide a method, or run a property.
        hidden = [name for name in names if hasattr(inspect.getattr_static(cls, name, None), "__get__")]
        if hidden:
            raise ValueError(f"its {cls.__name__} would replace {hidden}")
