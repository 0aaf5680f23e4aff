"""Builds the native launcher and two small helpers. Without a compiler the install goes on."""

import sys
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

trap = Extension(
    "unigraph.runner.guards._trap",
    sources=["unigraph/runner/guards/trap.c"],
    extra_compile_args=["-O2", "-Wall", "-fvisibility=hidden"],
    optional=True,
)

extensions = [strays]
if not sysconfig.get_config_var("Py_GIL_DISABLED"):  # the launcher relies on the GIL
    extensions.append(launcher)
if sys.version_info < (3, 12):  # later ones have `sys.monitoring`
    extensions.append(trap)
setup(ext_modules=extensions)
