"""scikit-learn's nested parameter names, such as `kernel__factors__1__lengthscale`, for kernax's immutable kernels."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

from kernax.kernels import After, Kernel, OnColumns
from kernax.parameters import replace


class NestedKernelParameters:
    """Extends an estimator's `get_params` and `set_params` into its `kernel`. Setting one makes a new kernel."""

    kernel: Any

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, and with `deep` the kernel's parts and parameters too."""
        own = super().get_params(deep)  # type: ignore[misc]
        return own | dict(_descendants(self.kernel, "kernel")) if deep else own

    def set_params(self, **params: Any) -> Self:
        """Set arguments, or parts of the kernel, by the names that `get_params` gives."""
        kernel = params.get("kernel", self.kernel)
        if isinstance(kernel, Kernel):
            for name in sorted(name for name in params if name.startswith("kernel__")):
                known = dict(_descendants(kernel, "kernel"))
                if name not in known:
                    raise ValueError(f"Invalid parameter {name!r} for {kernel}. Valid parameters are: {list(known)}.")
                kernel = params["kernel"] = _changed(kernel, name.split("__")[1:], params.pop(name))
        return super().set_params(**params)  # type: ignore[misc]


def _children(node: Any) -> dict[str, Any]:
    if isinstance(node, After):
        return {"kernel": node.kernel}
    if isinstance(node, OnColumns):
        return {"kernel": node.kernel, "columns": node.names or node.columns}
    if isinstance(node, Kernel):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if isinstance(node, tuple):
        return {str(index): part for index, part in enumerate(node) if isinstance(part, Kernel)}
    return {}


def _descendants(node: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, child in _children(node).items():
        yield f"{prefix}__{name}", child
        yield from _descendants(child, f"{prefix}__{name}")


def _changed(node: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    child = _changed(_children(node)[path[0]], path[1:], value)
    if isinstance(node, tuple):
        return tuple(child if str(index) == path[0] else part for index, part in enumerate(node))
    if isinstance(node, OnColumns) and path[0] == "columns":
        return node.kernel.on(child)
    # A new value goes through the constructor, which converts and checks it.
    return (replace if isinstance(child, Kernel) else dataclasses.replace)(node, **{path[0]: child})
