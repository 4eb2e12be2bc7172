"""Start a process for each library, watch its memory and its clock, and say how it ended."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from benchmarks.case import Case
from benchmarks.libraries import LIBRARIES
from benchmarks.worker import resident

ROOT = Path(__file__).parent.parent
POLL = 0.02
SET_UP_TIMEOUT = 120.0
COMPILING = 4.0  # seconds allowed to a peer for compilation before it is stopped for being slower than another

Measurement = dict[str, Any]


def environment(device: str) -> dict[str, str]:
    return os.environ | {
        "OPENBLAS_THREAD_TIMEOUT": "4",
        "JAX_PLATFORMS": "cuda,cpu" if device == "gpu" else "cpu",  # JAX raises if it cannot start one of these
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95",
    }


def describe_machine(device: str, small: bool) -> dict[str, Any]:
    command = [
        sys.executable,
        "-m",
        "benchmarks.machine",
        device,
        str(512 if small else 8192 if device == "gpu" else 3072),
    ]
    return json.loads(subprocess.check_output(command, env=environment(device), cwd=ROOT))


def measure_case(
    case: Case, libraries: list[str], device: str, folder: Path | None, deadline: float
) -> Iterator[tuple[str, Measurement]]:
    """Measure those of `libraries` that take part in the case."""
    needed = {target.of for target in case.targets}
    fastest = float("inf")
    for library in ("kernax", *case.peers):
        if library not in libraries:
            continue
        jobs_class, package = LIBRARIES["kernax-estimators" if library == "kernax" and case.estimator else library]
        if find_spec(package) is None:
            yield library, {"status": "missing"}
            continue
        timeout = case.timeout if library == "kernax" else case.peer_timeout
        if library not in needed:
            timeout = min(timeout, 2 * fastest + COMPILING)
        measurement = measure(case, jobs_class, device, folder, timeout, deadline)
        if library != "kernax" and measurement["status"] == "ok":
            fastest = min(fastest, measurement["first"])
        yield library, measurement


def measure(
    case: Case, jobs_class: str, device: str, folder: Path | None, timeout: float, deadline: float = float("inf")
) -> Measurement:
    """Run one worker. `timeout` is for each call; `deadline`, on `time.monotonic`, is for the whole run."""
    if time.monotonic() > deadline:
        return {"status": "skipped", "detail": "the run's time was spent"}
    with tempfile.TemporaryDirectory() as name:
        messages, log, request = (Path(name) / file for file in ("messages", "log", "request"))
        messages.touch()
        fields = {"case": case, "jobs_class": jobs_class, "device": device, "folder": folder, "launched": time.time()}
        request.write_bytes(pickle.dumps(fields))
        with request.open("rb") as stdin, log.open("w") as output:
            command = [sys.executable, "-m", "benchmarks.worker", name]
            worker = psutil.Popen(command, stdin=stdin, stdout=output, stderr=output, env=environment(device), cwd=ROOT)
        try:
            measurement = _watch(worker, messages, timeout, deadline)
        finally:
            _stop(worker)
        if measurement["status"] == "failed":
            measurement["log"] = log.read_text(errors="replace")[-3000:]
            errors = [line for line in measurement["log"].splitlines() if "Error" in line and not line.startswith(" ")]
            measurement["detail"] = errors[-1] if errors else f"exit status {worker.returncode}"
        return measurement


def _watch(worker: psutil.Popen, messages: Path, timeout: float, deadline: float) -> Measurement:
    state: Measurement = {"stage": "set-up"}
    memory_limit = 0.9 * psutil.virtual_memory().available
    peak, lines_read, size, stage_began = 0, 0, 0, time.monotonic()
    while True:
        exit_status, now = worker.poll(), time.monotonic()
        if messages.stat().st_size > size:
            text = messages.read_text()
            lines = text.split("\n")[:-1]  # the last is empty or half written
            for line in lines[lines_read:]:
                state |= json.loads(line)
            lines_read, size, stage_began = len(lines), len(text), now
        stage, waited = state["stage"], now - stage_began
        if stage == "done":
            return {"status": "ok", "memory": max(peak - state["idle"], 0)} | state
        if exit_status is not None:
            if exit_status < 0:
                return {"status": "crashed", "detail": f"{signal.Signals(-exit_status).name} in {stage}"}
            return {"status": "failed"}
        used = 0
        with suppress(psutil.NoSuchProcess):  # it has just ended, which the next round will see
            used = resident(worker)
        if used > memory_limit:
            return {"status": "out of memory", "detail": f"stopped at {used / 1e9:.1f} GB"}
        if stage in ("first call", "later calls"):
            peak = max(peak, used)
        if now > deadline or waited > (timeout if stage == "first call" else max(timeout, SET_UP_TIMEOUT)):
            bound = {"at_least": waited} if stage == "first call" else {}
            return {"status": "timeout", "detail": f"stopped after {waited:.1f} s in {stage}"} | bound
        time.sleep(POLL)


def _stop(worker: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [*worker.children(recursive=True), worker]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    worker.wait()
