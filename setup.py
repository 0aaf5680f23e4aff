"""Builds the native launcher and CUPTI's callback. Without a compiler the install goes on."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("unigraph/runner/replay/native")

launcher = Extension(
    "unigraph.runner.replay.native._native",
    sources=sorted(map(str, NATIVE.glob("*.c"))),
    depends=[str(NATIVE / "native.h")],
    extra_compile_args=["-O2", "-Wall", "-fvisibility=hidden"],
    optional=True,
)

strays = Extension(
    "unigraph.driver._strays",
    sources=["unigraph/driver/strays.c"],
    libraries=["dl"],
    extra_compile_args=["-O2", "-Wall", "-fvisibility=hidden"],
    optional=True,
)

# The launcher relies on the GIL.
setup(ext_modules=[strays] if sysconfig.get_config_var("Py_GIL_DISABLED") else [strays, launcher])
