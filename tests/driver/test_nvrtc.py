"""Compiling needs no GPU, so each set of NVIDIA's packages that an extra resolves to is tried."""

from importlib import metadata

import pytest

import unigraph as ug
from processes import output
from unigraph.driver import entry_points, kernels, nvrtc
from unigraph.driver.api import Version

INSTALLED = {each.name.replace("_", "-").removesuffix("-cu12") for each in metadata.distributions()}
HOPPER = (9, 0)


def needs(wheel):
    return pytest.mark.skipif(wheel not in INSTALLED, reason=f"needs {wheel}")


pytestmark = needs("nvidia-cuda-nvrtc")


@pytest.mark.parametrize("capability", [(7, 5), HOPPER])
def test_unigraphs_own_kernels_compile(capability):
    own = [(kernels._STRIDED_COPY.source, kernels._STRIDED_COPY.name)]
    own += ((entry_points._SOURCE, f"unigraph_transfer_{n}") for n in entry_points._CAPACITIES)
    for source, name in own:
        compiled = nvrtc.compile_afresh(source, name, capability)
        assert compiled.cubin.startswith(b"\x7fELF") and compiled.symbol == name.encode()
        assert b".text." + compiled.symbol in compiled.cubin


def test_a_template_in_a_namespace_is_found():
    source = "// é\nnamespace n { template <class T> __global__ void put(T* x) { *x = 1; } }"
    compiled = nvrtc.compile_afresh(source, "n::put<float>", HOPPER)
    assert compiled.symbol == b"_ZN1n3putIfEEvPT_" and compiled.symbol in compiled.cubin


@pytest.mark.parametrize(
    "header",
    [
        "cuda_fp16.h",
        "cuda_bf16.h",
        pytest.param("cuda/std/cstdint", marks=needs("nvidia-cuda-cccl")),
        pytest.param("mma.h", marks=needs("nvidia-cuda-crt")),
    ],
)
def test_cudas_headers_are_found(header):
    source = f"#include <{header}>\n__global__ void idle() {{}}"
    assert nvrtc.compile_afresh(source, "idle", HOPPER).symbol == b"_Z4idlev"


@pytest.mark.parametrize(
    ("source", "name", "words"),
    [
        ("__global__ void f(int* x) {\n *x = oops; }", "f", r'kernel\.cu\(2\).*"oops" is undef'),
        ("__global__ void f() {}", "other", '"other" is undefined'),
        ("#include <absent.h>", "f", r"pip install.*absent\.h"),
    ],
)
def test_an_error_shows_the_log(source, name, words):
    with pytest.raises(ug.UnigraphError, match=f"(?s)did not compile.*{words}"):
        nvrtc.compile_afresh(source, name, HOPPER)


@pytest.mark.parametrize(("capability", "words"), [((3, 0), "sm_30.*older"), ((99, 0), "newer")])
def test_a_gpu_that_nvrtc_does_not_know_is_named(capability, words):
    with pytest.raises(ug.UnsupportedError, match=words):
        nvrtc.compile_afresh("__global__ void f() {}", "f", capability)


def test_nvrtc_may_be_ahead_of_the_driver_only_within_a_major_version():
    major = nvrtc.version().major
    nvrtc.check_fits(Version(major, 0))
    nvrtc.check_fits(Version(major + 1, 0))
    with pytest.raises(ug.UnsupportedError, match=rf"driver for CUDA {major - 1}\.8 cannot load"):
        nvrtc.check_fits(Version(major - 1, 8))


def test_compiling_leaves_the_locale_alone():
    code = """
import locale
from unigraph.driver import nvrtc
nvrtc.compile_afresh("__global__ void f() {}", "f", (9, 0))
print(locale.getencoding())
"""
    assert output("-c", code, LC_ALL="C.UTF-8") == "UTF-8\n"


def test_cuda_core_is_not_needed_and_cupti_is_found():
    code = """
import sys; sys.modules["cuda.core"] = None
from cuda.pathfinder import load_nvidia_dynamic_lib
from unigraph.driver import nvrtc
print(nvrtc.compile_afresh("__global__ void f() {}", "f", (9, 0)).symbol.decode())
print(load_nvidia_dynamic_lib("cupti").found_via)
"""
    assert output("-c", code).split() == ["_Z1fv", "site-packages"]
