"""Builds the native launcher. Without a compiler the install goes on, and uses the Python path."""

from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("unigraph/runner/native")

setup(
    ext_modules=[
        Extension(
            "unigraph.runner.native._native",
            sources=sorted(map(str, NATIVE.glob("*.c"))),
            depends=[str(NATIVE / "native.h")],
            extra_compile_args=["-O2", "-Wall", "-fvisibility=hidden"],
            optional=True,
        )
    ]
)
