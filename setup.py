"""Builds the native launcher. Without a compiler the install goes on, and uses the Python path."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("unigraph/runner/native")

launcher = Extension(
    "unigraph.runner.native._native",
    sources=sorted(map(str, NATIVE.glob("*.c"))),
    depends=[str(NATIVE / "native.h")],
    extra_compile_args=["-O2", "-Wall", "-fvisibility=hidden"],
    optional=True,
)

# The launcher relies on the GIL.
setup(ext_modules=[] if sysconfig.get_config_var("Py_GIL_DISABLED") else [launcher])
