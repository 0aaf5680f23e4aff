"""Runs generated kernels on the host, so that their indexing is tested without a GPU."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

from unigraph.fusion.source import header

_FLAGS = "-std=c++20", "-shared", "-fPIC", "-w", "-ffp-contract=off", "-fsanitize=alignment"
_FLAGS += ("-fsanitize-undefined-trap-on-error",)


@functools.cache
def _folder():
    folder = tempfile.TemporaryDirectory()
    shim = Path(folder.name, "emulator.h")
    shim.write_text(Path(__file__).with_name(shim.name).read_text())
    subprocess.run(["g++", *_FLAGS, "-c", shim], check=True)  # precompiled, it saves a second each
    return folder


@functools.cache
def _compiled(source, name):
    declared = re.search(rf"{name}\(\s*(.*?)\) {{", source, re.S)[1].split(", ")
    types = [each.rpartition(" ")[0] for each in declared]
    passed = ", ".join(f"*({kind}*)arguments[{at}]" for at, kind in enumerate(types))
    text = source.replace(header("intrinsics.cuh"), "") + (
        'extern "C" void run(unsigned blocks, unsigned threads, void** arguments) {'
        f"launch(blocks, threads, {int('= row_' in source)}, [=] {{ {name}({passed}); }}); }}"
    )
    library = Path(_folder().name, f"{abs(hash(source))}.so")
    command = ["g++", *_FLAGS, "-fno-gnu-unique", "-include", library.with_name("emulator.h")]
    subprocess.run([*command, "-xc++", "-", "-o", library], input=text, text=True, check=True)
    return ctypes.CDLL(library).run


def emulated(kernel, launch):
    """What to call in place of the kernel's reference."""

    def run(*arguments):
        values = [ctypes.create_string_buffer(each.tobytes()) for each in arguments]
        table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        _compiled(kernel.source, kernel.name)(launch.grid[0], launch.block[0], table)

    return run
