"""Do one case with one library, in this process, appending a line of JSON to a file as each stage ends."""

import json
import pickle
import pkgutil
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.case import Case
from benchmarks.jobs import Task, data_for

SLOW = 5.0  # seconds: a longer call is repeated only to leave out compilation
VERY_SLOW = 40.0  # and a longer one not even for that
REPEAT_FOR = 0.7
MOST_REPEATS = 200
MOST_VALUES = 4000  # kept of each array in an answer


def resident(process: psutil.Process) -> int:
    """Bytes in use, without mapped files: the system takes those pages back when it needs them."""
    usage = process.memory_info()
    return usage.rss - getattr(usage, "shared", 0)


def timed(task: Task) -> float:
    start = time.perf_counter()
    task.run()
    return time.perf_counter() - start


def thinned(values: Any) -> list[float]:
    flat = np.ravel(values)
    return flat[np.linspace(0, len(flat) - 1, min(len(flat), MOST_VALUES)).astype(int)].astype(float).tolist()


def work(scratch: Path, case: Case, jobs_class: str, device: str, folder: Path | None, launched: float) -> None:
    def tell(stage: str, **fields: Any) -> None:
        with (scratch / "messages").open("a") as file:
            print(json.dumps({"stage": stage, **fields}), file=file)

    if case.after:
        earlier = pkgutil.resolve_name(jobs_class)(
            case.earlier(), data_for(case.earlier(), None, scratch), device, scratch
        )
        getattr(earlier, case.job)().run()
    start = time.time()
    data = data_for(case, folder, scratch)
    making_data = time.time() - start
    jobs = pkgutil.resolve_name(jobs_class)(case, data, device, scratch)
    task = getattr(jobs, case.job)()

    tell("first call", idle=resident(psutil.Process()))
    start = time.perf_counter()
    result = task.run()
    first = time.perf_counter() - start
    tell("reading", first=first, cold=time.time() - launched - making_data)
    answer = {key: thinned(values) for key, values in task.read(result).items()}
    del result  # or the later calls would be charged for two results

    tell("later calls", answer=answer)
    times: list[float] = []
    if first < (VERY_SLOW if jobs.compiles else SLOW):
        while sum(times) < REPEAT_FOR and len(times) < MOST_REPEATS:
            times.append(timed(task))
    on_device = {"memory": jobs.device_peak()} if device == "gpu" else {}
    tell("done", warm=statistics.median(times or [first]), calls=1 + len(times), **on_device)


if __name__ == "__main__":
    work(Path(sys.argv[1]), **pickle.load(sys.stdin.buffer))
