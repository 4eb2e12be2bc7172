"""Rewriting a version-1 file as version 2. It works on JSON and arrays alone, so no change to a class can alter it."""

from typing import Any

import numpy as np

Node = Any

_RENAMED = {
    "Data": "Observations",
    "Rows": "Sample",
    "DualPosterior": "DualSolution",
    "PrimalPosterior": "PrimalSolution",
    "NystromPosterior": "NystromSolution",
}


def upgrade(node: Node, arrays: dict[str, np.ndarray], rows: int | None = None) -> Node:
    """The node in version 2. Arrays that lose their padding are added to `arrays`. `rows` are the enclosing fit's."""
    if isinstance(node, list):
        return [upgrade(item, arrays, rows) for item in node]
    if not isinstance(node, dict):
        return node
    if node.keys() != {"class", "fields"}:
        return {key: upgrade(item, arrays, rows) for key, item in node.items()}
    name = node["class"]
    rows = node["fields"]["input_shape"]["tuple"][0] if name == "Fit" else rows
    fields = {key: upgrade(item, arrays, rows) for key, item in node["fields"].items()}

    def read(array: Node) -> np.ndarray:
        return arrays[array["array"]].T if array.get("transposed") else arrays[array["array"]]

    def unpadded(array: Node, trailing: int = 1) -> Node:
        # Counted from the end, since a batch of fits has further axes in front.
        arrays[key := f"unpadded {len(arrays)}"] = read(array)[(..., slice(rows), *[slice(None)] * trailing)]
        return {"array": key}

    match name:
        case "Fit":
            fields["solution"] = fields.pop("posterior")
            del fields["cache"]
        case "ConjugateGradient" | "Nystrom":
            del fields["mesh"]
        case "Data":
            fields = {key: unpadded(fields[key], key != "weight") for key in ("X", "y", "weight")}
        case "DualPosterior":
            fields |= fields.pop("system")["fields"] | fields.pop("solution")["fields"]
            fields |= {
                key: unpadded(fields[key], key != "root_weight")
                for key in ("X", "root_weight", "alpha", "solved_basis")
            }
            del fields["rows"]
        case "PrimalPosterior":
            fields |= fields.pop("design")["fields"] | {"alpha": unpadded(fields["alpha"])}
        case "NystromPosterior":
            fields |= fields.pop("design")["fields"]
            centers, single = read(fields["centers"]), fields["dtype"] == "float32"
            rounding = 32 * 2.0**-23 if single else 2048 * 2.0**-52
            fields["jitter"] = 4 * centers.shape[-2] * float(np.finfo(centers.dtype).eps) + rounding
            problem = deferred["tuple"][1]["fields"] if (deferred := fields.pop("deferred")) else {}
            fields |= {"lam": problem.get("lam"), "observations": problem.get("data")}
        case "Standardised":
            fields["far"] = 30.0
    # These go by their fields, since a user's subclass has a name of its own.
    if fields.keys() >= {"kernel", "lam", "mean", "solver", "scale", "dtype"}:
        fields["likelihood"] = {"class": "Gaussian", "fields": {}}
    if fields.keys() >= {"validation", "scorer", "score"}:
        outputs, shape = read(fields["validation"]["fields"]["y"]).shape[1], fields.pop("scorer")["fields"]["shape"]
        fields["output_shape"] = {"tuple": shape["tuple"][1:] or [outputs] * (outputs > 1)}
    if fields.keys() >= {"y_unit_", "left_out_"}:
        fields["variance_factor_"] = None
    return {"class": _RENAMED.get(name, name) if isinstance(name, str) else name, "fields": fields}
