"""Rewriting a version-1 file as version 2. It works on JSON and arrays alone, so no change to a class can alter it."""

from collections.abc import Callable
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
            fields |= {"far": 30.0, "normal": None}
        case "OnColumns":
            fields["names"] = None
        case "Trend":
            fields["channels"] = None
        case "Rows":
            fields["groups"] = None
    # These go by their fields, since a user's subclass has a name of its own.
    if fields.keys() >= {"kernel", "lam", "mean", "solver", "scale", "dtype"}:
        fields |= {"likelihood": _record("Gaussian"), "outputs": None, "gradient_noise": None}
    if fields.keys() >= {"validation", "scorer", "score"}:
        outputs, shape = read(fields["validation"]["fields"]["y"]).shape[1], fields.pop("scorer")["fields"]["shape"]
        fields["output_shape"] = {"tuple": shape["tuple"][1:] or [outputs] * (outputs > 1)}
        fields["gradients"] = None
    if fields.keys() >= {"kernel", "objective", "solver", "frozen", "progress", "random_state"}:
        _upgrade_estimator(name, fields, read, arrays)
    return {"class": _RENAMED.get(name, name) if isinstance(name, str) else name, "fields": fields}


def _record(name: str, **fields: Node) -> Node:
    return {"class": name, "fields": fields}


def _upgrade_estimator(
    name: Node, fields: dict, read: Callable[[Node], np.ndarray], arrays: dict[str, np.ndarray]
) -> None:
    """An estimator had one Gaussian fit, with normal intervals and no range."""

    def stored(array: np.ndarray) -> Node:
        arrays[key := f"derived {len(arrays)}"] = array
        return {"array": key}

    is_regressor = name == "KernelRegressor" or "y_unit_" in fields
    if name != "KernelRegressor" and "y_unit_" not in fields:
        fields["class_weight"] = None
    if name != "KernelClassifier" and "classes_" not in fields:
        fields["likelihood"] = _record("Gaussian") if "fit_" in fields else "auto"
    if "fit_" not in fields:
        return
    inputs, calibration, words = fields["inputs_"]["fields"], None, ""
    if fields["inputs_"]["class"] == "Standardised":
        kinds = [column["fields"]["kind"] == "categories" for column in fields["columns_"]["tuple"]]
        inputs["kinds"] = stored(np.array(kinds, int)[read(inputs["source"])])
        kernel = fields["fit_"]["fields"]["model"]["fields"]["kernel"]
        words = "Matérn-5/2" + " + Matérn-3/2" * (kernel["class"] == "Sum")
    else:
        inputs["fill"] = stored(np.median(read(fields["sample_"]["fields"]["X"]), axis=0))
    if is_regressor:
        centre, unit, ends = fields.pop("y_centre_"), fields.pop("y_unit_"), [{"float": "-inf"}, {"float": "inf"}]
        outcome = _record(
            "Outcome", centre=centre, unit=unit, low=ends[0], high=ends[1], whole=False, reach={"tuple": ends}
        )
        fields |= {"outcome_": outcome, "known_errors_": False}
        sample = fields["sample_"]["fields"]
        sample["y"] = stored(read(sample["y"]) * read(unit) + read(centre))
    else:
        calibration = _record("Softmax", sharpness=fields.pop("sharpness_"), offsets=fields.pop("offsets_"))
        fields["counts_repeats_"] = False
    del fields["left_out_"]
    shares = {"share": 1.0, "interval_share": 1.0}
    member = _record(
        "Member",
        words=words,
        fit=fields.pop("fit_"),
        bend=None,
        left_out=None,
        doubt=None,
        calibration=calibration,
        **shares,
    )
    # Its terms were not searched for, so a new fit would be no test of it.
    fields["time_column_"] = None
    fields["members_"] = {"tuple": [member]}
