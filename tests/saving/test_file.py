"""Writing is atomic, and a damaged, foreign or hostile file gets a clear error."""

import json
import os
import pickle
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import kernax as kx
from kernax.saving.file import checksum


@pytest.fixture
def path(tmp_path):
    kx.save(kx.RBF([1.0, 2.0]), tmp_path / "kernel")
    return tmp_path / "kernel"


def forge(path, root, version="2", **arrays):
    """Write any tree with a valid checksum."""
    text = root if isinstance(root, bytes) else json.dumps({"custom": [], "root": root}).encode()
    arrays["tree"] = np.frombuffer(text, np.uint8)
    save_file(arrays, path, {"format": "kernax", "version": version, "xxh3": checksum(arrays)})


def test_any_truncation_or_flipped_bit_is_refused(path):
    whole = path.read_bytes()
    for index, byte in enumerate(whole):
        for damaged in (whole[:index], whole[:index] + bytes([byte ^ 1 << index % 8]) + whole[index + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(kx.FileFormatError):
                kx.load(path)


def test_foreign_newer_and_missing_files(path):
    path.write_bytes(pickle.dumps(kx.RBF()))
    with pytest.raises(kx.FileFormatError, match="not a kernax file"):
        kx.load(path)
    save_file({"weights": np.ones(2)}, path)
    with pytest.raises(kx.FileFormatError, match=r"not one written by kernax\.save"):
        kx.load(path)
    forge(path, None, version="3")
    with pytest.raises(kx.FileFormatError, match="needs a newer kernax"):
        kx.load(path)
    with pytest.raises(FileNotFoundError):
        kx.load(path.with_name("absent"))


@pytest.mark.parametrize(
    ("root", "message"),
    [
        ({"class": "this:s", "fields": {}}, "unknown class"),
        ({"class": {"custom": "this.s"}, "fields": {}}, "this.s"),
        ({"custom": "this.s"}, "this.s"),
        ({"class": "RBF", "fields": {"lengthscale": 1, "block": 1}}, "but the class has"),
        ({"class": "sklearn.RBF", "fields": {"diag": 1}}, "would replace"),
        ({"class": "sklearn.RBF", "fields": {"__dict__": {"dict": []}}}, "would replace"),
        ({"array": "indices", "view": "|O"}, "TypeError"),
        ({"dtype": "f8,f8"}, "unknown dtype"),
        ({"array": "absent"}, "absent"),
        ({"random_state": ["MT19937", [1] * 624, 10**6]}, "impossible random state"),
        ({"sparse": "csr_array", "parts": {"tuple": [[1], {"array": "indices"}, [0, 1]]}, "shape": [1, 2]}, "indices"),
        ({"reduce": "this"}, "unknown entry"),
        (b"[" * 100_000, "RecursionError"),
        (b"\xff", "cannot be loaded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_forged_tree_runs_nothing(path, root, message):
    forge(path, root, indices=np.array([9]))
    with pytest.raises(kx.FileFormatError, match=message):
        kx.load(path)
    assert "this" not in sys.modules


def test_a_forged_tree_cannot_call_a_supplied_function(path):
    calls = []
    forge(path, {"class": {"custom": "record"}, "fields": {}})
    with pytest.raises(kx.FileFormatError, match="is a class in the file"):
        kx.load(path, custom={"record": lambda: calls.append(1)})
    assert calls == []


def test_a_failed_write_leaves_the_old_file_and_no_litter(path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        kx.save(kx.Linear(), path)
    assert isinstance(kx.load(path), kx.RBF)
    assert list(path.parent.iterdir()) == [path]


def test_overwriting_keeps_permissions_and_links(path):
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    kx.save(kx.Linear(), link)
    assert link.is_symlink() and isinstance(kx.load(path), kx.Linear)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_loaded_object_outlives_its_file(path):
    kernel = kx.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert kernel.lengthscale.tolist() == [1.0, 2.0]


def test_refuses_bad_paths(path):
    with pytest.raises(ValueError, match=r"save\(obj, path\)"):
        kx.save(path, kx.RBF())
    with pytest.raises(FileNotFoundError, match="does not exist"):
        kx.save(kx.RBF(), path.parent / "absent" / "kernel")


def test_a_full_disk_is_an_os_error(path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            kx.save(np.zeros(1 << 20), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(kx.load(path), kx.RBF) and list(path.parent.iterdir()) == [path]


def test_only_an_ordinary_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="not an ordinary file"):
        kx.save(kx.RBF(), pipe)
    assert pipe.is_fifo()


def test_a_new_file_is_made_in_its_own_folder_with_the_usual_rights(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "mkdir", None)
    kx.save(kx.RBF(), tmp_path / "kernel")
    (tmp_path / "plain").touch()
    assert (tmp_path / "kernel").stat().st_mode == (tmp_path / "plain").stat().st_mode
