"""Run the ```python blocks of Markdown pages: each page top to bottom, as one script in an empty folder."""

import os
import re
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BLOCK = re.compile(r"^( *)```python\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def script(page: str) -> str:
    """The page's code, each line at its own line number so that tracebacks point into the page."""
    code = ""
    for block in BLOCK.finditer(page):
        code += "\n" * (page.count("\n", 0, block.start(2)) - code.count("\n")) + textwrap.dedent(block[2])
    return code


def passes(page: Path) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{page.stem}_page.py")
        path.write_text(script(page.read_text(encoding="utf-8")), encoding="utf-8")
        environment = os.environ | {"MPLBACKEND": "Agg"}
        run = subprocess.run([sys.executable, path], cwd=folder, env=environment, capture_output=True, text=True)
    print(f"{page}: FAILED\n{run.stdout}{run.stderr}" if run.returncode else f"{page}: ok", flush=True)
    return run.returncode == 0


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        sys.exit(not all(list(pool.map(passes, map(Path, sys.argv[1:])))))
