"""Runs Python in a process of its own, which inherits no unigraph setting but the cache's."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent
EXAMPLES = TESTS.parent / "examples"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def python(*arguments, cwd=TESTS, **variables):
    """In the root, `-c` and `-m` would import the checkout, which may lack the compiled parts."""
    inherited = {
        key: value
        for key, value in os.environ.items()
        if key == "UNIGRAPH_CACHE_DIR" or not key.startswith("UNIGRAPH")
    }
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | variables,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )


def output(*arguments, **options):
    result = python(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
