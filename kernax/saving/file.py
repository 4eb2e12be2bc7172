"""The file: its header, its checksum, and writing it atomically."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open
from xxhash import xxh3_128

from kernax.arrays import transforming
from kernax.saving import version_1
from kernax.saving.decode import Decoder
from kernax.saving.encode import Encoder, fingerprint

VERSION = 2

# What a tree that no kernax wrote can raise while it is read.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


class FileFormatError(ValueError):
    """A file that is damaged, is not kernax's, or is from a newer kernax."""


def save(obj: Any, path: str | os.PathLike, custom: Any = None) -> None:
    """Write a kernel, model, fit, objective or estimator, or a list or dict of them, to one safetensors file.

    A fit holds its training inputs, so the file does too. It holds no factor and no mesh. The write is atomic:
    `path` has either its old contents or the whole of the new.

    Args:
        obj: What to save.
        path: Where.
        custom: {name: function or class}, to choose the names under which `load` asks for your own code.
            It is needed only where two of them, such as two lambdas, have the same name.

    Examples:
        >>> import tempfile
        >>> import kernax as kx
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     kx.save(2.0 * kx.RBF(3.0), f"{folder}/kernel.safetensors")
        ...     kx.load(f"{folder}/kernel.safetensors")
        2 * RBF(lengthscale=3)
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path must be a file name, got {type(path).__name__}. The order is save(obj, path).")
    if transforming():
        raise ValueError("save takes concrete arrays: call it outside jit, grad and vmap.")
    encoder = Encoder(custom)
    root = encoder.encode(obj, type(obj).__name__)
    tree = json.dumps({"custom": sorted(encoder.used), "root": root}, allow_nan=False, separators=(",", ":"))
    arrays = encoder.arrays | {"tree": np.frombuffer(tree.encode(), np.uint8)}
    _write(Path(path).resolve(), arrays, {"format": "kernax", "version": str(VERSION), "xxh3": checksum(arrays)})


def load(path: str | os.PathLike, custom: Any = None) -> Any:
    """Read what `save` wrote. Nothing is unpickled, and nothing is imported or called by a name in the file.

    Args:
        path: The file.
        custom: Your own classes, functions and networks that the saved object used, as a list or as {name: one}.
            A network lends only its classes and functions; its weights come from the file.

    Raises:
        FileFormatError: The file is damaged, is not kernax's, or is from a newer kernax.
    """
    supplied = Encoder(custom)
    supplied.encode([item for _, item in supplied.supplied], "custom")
    arrays, version = _read(Path(path))
    try:
        tree = json.loads(arrays["tree"].tobytes())
        if not (missing := [name for name in tree["custom"] if name not in supplied.custom]):
            root = version_1.upgrade(tree["root"], arrays) if version == "1" else tree["root"]
            loaded = (decoder := Decoder(arrays, supplied.custom)).decode(root)
            if decoder.code_is_unchanged():
                return loaded
    except _MALFORMED as error:
        raise FileFormatError(f"{path} cannot be loaded: {error} ({type(error).__name__}).") from error
    if not missing:
        raise ValueError(
            f"{path} holds a fit that was made with other code than what custom= gives for {tree['custom']}, or with "
            "other values in it. Pass the same functions and classes."
        )
    raise ValueError(
        f"{path} uses code that is not part of kernax: {missing}. Pass those classes and functions, or a network "
        "made of them, as load(path, custom=[...]) or custom={name: ...}."
    )


def checksum(arrays: dict[str, np.ndarray]) -> str:
    """XXH3 over each key and its array's fingerprint, in the order of the keys."""
    return xxh3_128(b"".join(key.encode() + fingerprint(arrays[key]) for key in sorted(arrays))).hexdigest()


def _write(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: the folder {path.parent} does not exist.")
    if path.exists() and not path.is_file():
        raise OSError(f"Cannot save to {path}: it exists, and is not an ordinary file.")
    # A rename is atomic only within one file system. Made beside its target, the draft also gets the folder's rights.
    draft = path.with_name(f".kernax-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(safetensors.numpy.save(arrays, metadata))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _read(path: Path) -> tuple[dict[str, np.ndarray], str]:
    # Opening it here gives the usual errors for a missing file, a folder or a lack of permission.
    path.open("rb").close()
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata)
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError, AttributeError) as error:
        raise FileFormatError(f"{path} is truncated, damaged or not a kernax file: {error}") from error
    if metadata.get("xxh3") != checksum(arrays):
        raise FileFormatError(f"{path} is damaged: its contents do not match its checksum.")
    return arrays, metadata["version"]


def _check_version(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != "kernax":
        raise FileFormatError(f"{path} is a safetensors file, but not one written by kernax.save.")
    if (version := metadata.get("version", "")) not in map(str, range(1, VERSION + 1)):
        raise FileFormatError(
            f"{path} has format version {version!r}, and this kernax reads versions 1 to {VERSION}. "
            "A newer file needs a newer kernax."
        )
