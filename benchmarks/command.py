"""The command line of a benchmark that is a set of named jobs, each of which returns a table."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path

type Jobs = Mapping[str, Callable[[argparse.Namespace], str]]


def parser_for(jobs: Jobs, description: str | None, data_files: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="+", choices=jobs)
    parser.add_argument("--data", type=Path, help=f"the folder of {data_files}")
    return parser


def run(jobs: Jobs, options: argparse.Namespace) -> None:
    for name in options.jobs:
        print(jobs[name](options), end="\n\n", flush=True)
