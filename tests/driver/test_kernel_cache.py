"""Compiled kernels on disk: what is served from there, and what never is."""

import errno
import json
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from test_nvrtc import HOPPER, needs

import unigraph as ug
from processes import NO_GPU, output, python
from unigraph.cli import doctor
from unigraph.driver import kernel_cache, nvrtc

pytestmark = needs("nvidia-cuda-nvrtc")

SOURCE = "__global__ void f(int* x) { *x = VALUE; }\n__global__ void g() {}"
IN_A_PROCESS = """
import hashlib
from concurrent.futures import ThreadPoolExecutor
from cuda.bindings import nvrtc as bindings
from unigraph.driver import nvrtc

compiles, real = [], bindings.nvrtcCompileProgram
bindings.nvrtcCompileProgram = lambda *given: compiles.append(1) or real(*given)

def compile(value):
    return nvrtc.compile_kernel(f"__global__ void f(int* x) {{ *x = {value}; }}", "f", (9, 0))

with ThreadPoolExecutor(4) as threads:
    kernels = list(threads.map(compile, range(4)))
print(len(compiles), hashlib.sha256(repr(kernels).encode()).hexdigest())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("UNIGRAPH_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def compiles(monkeypatch):
    """Grows with each run of NVRTC."""
    made, bindings = [], nvrtc._nvrtc()
    real = bindings.nvrtcCompileProgram
    monkeypatch.setattr(bindings, "nvrtcCompileProgram", lambda *a: made.append(1) or real(*a))
    return made


def kernel(value=1, source=SOURCE, name="f", capability=HOPPER, flags=()):
    """As a new process would ask for it."""
    return nvrtc.compile_kernel.__wrapped__(source, name, capability, (f"-DVALUE={value}", *flags))


def test_a_second_process_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.delenv("UNIGRAPH_CACHE_DIR")
    first, second = (output("-c", IN_A_PROCESS, XDG_CACHE_HOME=str(tmp_path)) for _ in range(2))
    assert first.split()[0] == "4" and second.split() == ["0", first.split()[1]]
    assert len(list((tmp_path / "unigraph" / "kernels").iterdir())) == 4


def test_processes_fill_one_folder_at_once(folder):
    def run(_):
        return output("-c", IN_A_PROCESS).split()

    with ThreadPoolExecutor(3) as threads:
        (digest,) = {digest for _, digest in threads.map(run, range(3))}
    assert run(0) == ["0", digest] and len(list(folder.iterdir())) == 4


def test_threads_compile_side_by_side(monkeypatch):
    expected = [nvrtc.compile_afresh(SOURCE, "f", HOPPER, (f"-DVALUE={n}",)) for n in range(8)]
    bindings, together = nvrtc._nvrtc(), threading.Barrier(4, timeout=60)
    real = bindings.nvrtcCompileProgram
    monkeypatch.setattr(bindings, "nvrtcCompileProgram", lambda *a: (together.wait(), real(*a))[1])
    monkeypatch.setattr(kernel_cache, "_MOST_FILES", 2)  # so they delete each other's files too
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(kernel, range(8))) == expected
    assert len(set(expected)) == 8


@pytest.mark.parametrize(
    "other", [{"value": 2}, {"source": SOURCE + " "}, {"name": "g"}, {"capability": (8, 0)}]
)
def test_each_part_of_the_key_counts(compiles, other):
    first, second = kernel(), kernel(**other)
    assert (kernel(), kernel(**other)) == (first, second) and len(compiles) == 2


def test_another_nvrtc_compiles_again(compiles, monkeypatch):
    kernel()
    monkeypatch.setattr(nvrtc, "build", nvrtc.build.__wrapped__)
    monkeypatch.setattr(nvrtc, "version", lambda: nvrtc.Version(99, 0))
    kernel()
    assert len(compiles) == 2


@pytest.mark.parametrize("by_flag", [False, True])
def test_a_changed_header_is_seen(tmp_path, folder, by_flag):
    header, kernels = tmp_path / "value.h", []
    given = {"source": f'#include "{header}"\n{SOURCE}'}
    for value in (1, 2):
        header.write_text(f"constexpr int value = {value};")
        kernels.append(kernel("value", **{"flags": (f"-include={header}",)} if by_flag else given))
    assert kernels[0] != kernels[1] and not folder.exists()


def test_an_error_is_not_kept(folder):
    with pytest.raises(ug.UnigraphError, match="did not compile"):
        kernel("oops")
    assert not folder.exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:32],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:],
    ],
)
def test_a_damaged_file_is_replaced(compiles, folder, damage):
    expected = kernel()
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert kernel() == kernel() == expected and len(compiles) == 2


def test_another_kernels_file_is_not_loaded(folder):
    expected = kernel(1), kernel(2)
    shutil.copy(*folder.iterdir())
    assert (kernel(1), kernel(2)) == expected


def test_files_are_private(compiles, folder, monkeypatch):
    kernel()
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600]
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    kernel()
    assert len(compiles) == 2


@pytest.mark.parametrize("bound", ["_MOST_BYTES", "_MOST_FILES"])
def test_the_longest_unused_go_and_only_its_own(compiles, folder, monkeypatch, bound):
    kernel(1)
    (first,) = folder.iterdir()
    kernel(2)
    theirs = [folder / name for name in ("notes.txt", "mine.kernel", f"{first.name}.bak")]
    abandoned = folder / f"{first.name}.abc.partial"
    for each in (*theirs, abandoned):
        each.write_bytes(bytes(100_000))
    for each in folder.iterdir():
        os.utime(each, (0, {first: 1, abandoned: 0}.get(each, 2)))
    unit = first.stat().st_size if bound == "_MOST_BYTES" else 1
    monkeypatch.setattr(kernel_cache, bound, 2 * unit)
    for value in (1, 3, 1, 3):
        kernel(value)
    assert len(compiles) == 3 and len(list(folder.iterdir())) == len(theirs) + 2
    assert all(each.exists() for each in theirs)


def test_a_deleted_folder_comes_back(compiles, folder):
    expected = kernel()
    shutil.rmtree(folder)
    assert kernel() == kernel() == expected and len(compiles) == 2


def test_a_folder_that_cannot_be_made_is_done_without(compiles, folder):
    folder.write_text("a file")
    assert kernel() == kernel() and len(compiles) == 2 and folder.read_text() == "a file"


@pytest.mark.parametrize(("call", "code"), [("open", errno.EROFS), ("replace", errno.ENOSPC)])
def test_a_folder_that_cannot_be_written_is_still_read(compiles, folder, monkeypatch, call, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    expected = kernel(1)
    with monkeypatch.context() as patch:
        patch.setattr(os, call, refuse)
        patch.setattr(os, "utime", refuse)
        assert kernel(1) == expected != kernel(2)
    assert len(compiles) == 2 and len(list(folder.iterdir())) == 1


def test_it_can_be_turned_off(compiles, folder, monkeypatch):
    kernel(1)
    monkeypatch.setenv("UNIGRAPH_CACHE", "off")
    kernel(1), kernel(2)
    assert len(compiles) == 3 and len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("xdg", ["", "relative"])
def test_it_is_in_the_home_folder_by_default(tmp_path, monkeypatch, xdg):
    monkeypatch.delenv("UNIGRAPH_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", xdg)
    assert kernel_cache.folder() == tmp_path / ".cache" / "unigraph" / "kernels"


def test_doctor_says_where_it_is(folder):
    def run(*flags, **variables):
        code = "import sys; sys.modules.update(torch=None, paddle=None, cupy=None)\n"
        code += f"from unigraph.cli import main; sys.exit(main(['doctor', *{flags}]))"
        return python("-c", code, **NO_GPU, **variables)

    assert f"Cache    {folder}\n" in run().stdout
    assert json.loads(run("--json", UNIGRAPH_CACHE="0").stdout)["kernel_cache"]["folder"] is None
    misspelt = run(UNIGRAPH_CACHE="of")
    assert misspelt.returncode == 1 and "Did you mean 'off'?" in misspelt.stdout


def test_doctors_trial_always_compiles(compiles, monkeypatch):
    monkeypatch.setattr(nvrtc, "check_fits", lambda _: None)
    monkeypatch.setattr(doctor, "driver_info", lambda: type("Info", (), {"version": None}))
    monkeypatch.setattr(doctor.gpu, "compute_capability", lambda _: HOPPER)
    assert [doctor._nvrtc([{"index": 0}])["error"] for _ in range(2)] == [None, None]
    assert len(compiles) == 2
