"""Each of PyTorch's settings is in a call's key, or has a reason not to be."""

import pkgutil
import re
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import unigraph as ug
from twins import as_eager

C, backends = torch._C, torch.backends


@contextmanager
def switched(get, put, value):
    before = get()
    put(not before if value is None else value)
    try:
        yield
    finally:
        put(before)


def flip(getter, setter=None, value=None):
    setter = setter or re.sub("get|is", "set", getter, count=1)
    return getter, lambda: switched(getattr(C, getter), getattr(C, setter), value)


def flip_pair(getter):
    def put(pair):
        getattr(C, getter.replace("get", "set"))(*pair)

    return getter, lambda: switched(getattr(C, getter), put, (False, True))


def precision(library, work):
    get, put = C._get_fp32_precision_getter, C._set_fp32_precision_setter
    value = "ieee" if library == "cuda" and work != "matmul" else "tf32"
    return f"_get_fp32_precision_getter:{library}.{work}", lambda: switched(
        partial(get, library, work), partial(put, library, work), value
    )


def attention_order():
    names = ("MATH", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "FLASH_ATTENTION", "OVERRIDEABLE")
    return sdpa_kernel([getattr(SDPBackend, name) for name in names], set_priority=True)


def determinism(**options):
    def put(on):
        torch.use_deterministic_algorithms(on, **(options if on else {}))

    return switched(torch.are_deterministic_algorithms_enabled, put, True)


def anomalies(check_nan):
    return torch.autograd.set_detect_anomaly(True, check_nan)


def autocast(device_type, dtype=torch.bfloat16):
    @contextmanager
    def block():  # `torch.autocast` declines a device that is not there
        get, put = torch.is_autocast_enabled, torch.set_autocast_enabled
        with switched(partial(get, device_type), partial(put, device_type), True):
            get, put = torch.get_autocast_dtype, torch.set_autocast_dtype
            with switched(partial(get, device_type), partial(put, device_type), dtype):
                yield
        torch.clear_autocast_cache()

    return block


# By getter: a block in which it answers otherwise.
GUARDED = dict(
    [
        *(
            flip(f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}")
            for name in ("flash", "math", "mem_efficient", "cudnn", "fa3", "fa4", "overrideable")
        ),
        flip("_get_math_sdp_allow_fp16_bf16_reduction"),
        ("_get_sdp_priority_order", attention_order),
        flip("_get_blas_preferred_backend", value=C._BlasBackend.Cublaslt),
        flip("_get_linalg_preferred_backend", value=C._LinalgBackend.Cusolver),
        flip_pair("_get_cublas_allow_fp16_reduced_precision_reduction"),
        flip_pair("_get_cublas_allow_bf16_reduced_precision_reduction"),
        flip("_get_cublas_allow_fp16_accumulation"),
        flip("_get_cublaslt_prefer_grouped_gemm"),
        flip("_get_native_aot_enabled"),
        flip("_get_native_aot_unconditional_masked"),
        flip("_get_sm_carveout_experimental", value=8),
        flip("_cuda_tunableop_is_enabled", "_cuda_tunableop_enable"),
        *(flip(f"_get_cudnn_{name}") for name in ("enabled", "benchmark", "deterministic")),
        flip("_get_cudnn_depthwise_kernel", value="native"),
        *(flip(f"_get_{n}") for n in ("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled")),
        flip("_get_qengine", value=2),
        flip("_get_cpu_allow_fp16_reduced_precision_reduction"),
        *(precision(a, b) for a in ("cuda", "mkldnn") for b in ("matmul", "conv", "rnn")),
        flip("_is_grad_layout_enforcement_enabled"),
        flip("is_autocast_cache_enabled"),
        flip("get_default_dtype", "_set_default_dtype", torch.float64),
        ("_get_deterministic_algorithms", partial(determinism, warn_only=True)),
        ("_get_deterministic_algorithms_warn_only", determinism),
        flip("_get_deterministic_fill_uninitialized_memory"),
        ("is_anomaly_enabled", partial(anomalies, False)),
        ("is_anomaly_check_nan_enabled", partial(anomalies, True)),
        ("_is_torch_function_enabled", C.DisableTorchFunctionSubclass),
        ("_get_function_stack_at", partial(torch.device, "meta")),
        ("is_grad_enabled", torch.enable_grad),
        ("is_inference_mode_enabled", torch.inference_mode),
        ("is_autocast_enabled:cpu", autocast("cpu")),
        ("is_autocast_enabled:cuda", autocast("cuda")),
        ("get_autocast_dtype:cpu", autocast("cpu", torch.float16)),
        ("get_autocast_dtype:cuda", autocast("cuda", torch.float16)),
    ]
)
# What has to be on, in both blocks, for a switch to matter.
UNDER = {
    "_get_deterministic_algorithms_warn_only": partial(determinism, warn_only=True),
    "_get_deterministic_fill_uninitialized_memory": partial(determinism, warn_only=True),
    "is_anomaly_check_nan_enabled": partial(anomalies, False),
    "_get_function_stack_at": partial(torch.device, "cpu"),
    "get_autocast_dtype:cpu": autocast("cpu"),
    "get_autocast_dtype:cuda": autocast("cuda"),
}
TESTED_BELOW = {"_get_default_device", "mha", "opt_einsum", "python_native"}
EXCUSED = {
    "It is another view of what is guarded": (
        "_get_(cublas|cudnn|onednn)_allow_tf32|_get_float32_matmul_precision"
        "|get_autocast_(cpu|gpu)_dtype|is_autocast_cpu_enabled|_is_any_autocast_enabled"
        "|_get_torch_function_state|_is_torch_function_(all_disabled|mode_enabled)"
        "|cuda|cudnn|mkldnn|nnpack|quantized"
    ),
    "Under it the call runs inline": "_get_dispatch_(mode|stack_at)|_get_tracing_state|_is_tracing",
    "It counts only at a dual level, where the call runs inline": "_is_fwd_grad_enabled",
    "It is for hardware or a runtime that unigraph does not run on": (
        r"\w*(miopen|rocm|_ipu_|_xla_|privateuse|mobile|xnnpack|_ck_)\w*"
        "|miopen|mps|xnnpack|kleidiai|xeon|_coreml|_nnapi"
    ),
    "It changes only warnings and messages": (
        r"_get_(backcompat_\w+|warnAlways|autograd_fallback_mode|cpp_backtrace|thread_name)"
        r"|_get_caught_jit_\w+|_cuda_get_sync_debug_mode|_get_symbolize_mode"
    ),
    "It decides how work is scheduled or recorded on the host, and not what a device computes": (
        "get_num_(interop_)?threads|_is_multithreading_enabled|_is_view_replay_enabled"
        "|_get_graph_exec_group|_cuda_get_conv_benchmark_empty_cache"
    ),
    "It steers a search that eager, too, makes once and then remembers": (
        r"_cuda_get_cudnn_benchmark_limit|_cuda_tunableop_(?!is_enabled)\w+"
    ),
    "It is DTensor's: a cache, or a switch that is guarded with its class": r"(?i:\w*dtensor\w*)",
    "It chooses whether to raise for a backward that cannot be captured": r"\w*stale_capture\w*",
    "It is no setting, but a fact about the build or about its argument": (
        r"\w+_available|_get_(accelerator|all_dtypes|cpu_capability|blas_default_backend|nested_int)"
        r"|_get_\w*(version|upgrader|schema|operation|model|module|backports|reserve_space)\w*"
        r"|cpu|cusparselt|mkl|openmp|_is_cudnn_attention_decode_disabled"
    ),
    "It is for TorchScript's optimizer, which keeps a plan once it has one": (
        "_get_graph_executor_optimize"
    ),
}


def takes_a_subject(function):
    """Such a getter tells about the tensor, graph or name that it is given."""
    try:
        function()
    except TypeError:
        return True
    except RuntimeError as error:
        return bool(re.search("argument|expected|invalid", str(error), re.IGNORECASE))
    return False


@pytest.mark.paths("native")
def test_every_getter_is_guarded_or_excused():
    getters = filter(
        re.compile(r"_?(get|is)_|_cuda_get_|_cuda_tunableop_\w*(is|get)_").match, dir(C)
    )
    modules = [each.name for each in pkgutil.iter_modules(backends.m.__path__)]
    known = {name.partition(":")[0] for name in GUARDED} | TESTED_BELOW
    excuses = re.compile("|".join(EXCUSED.values()))
    unknown = [n for n in (*getters, *modules) if n not in known and not excuses.fullmatch(n)]
    unknown = [n for n in unknown if n in modules or not takes_a_subject(getattr(C, n))]
    assert not unknown, " ".join(unknown)
    assert not any(map(excuses.fullmatch, known))


def calls_around(fast, x, block):
    for switch in (False, True, False, True):
        with block() if switch else torch.no_grad():
            yield [fast(x) for _ in range(3)]


def is_for_other_device(name, device):
    host = re.search("cpu|mkldnn|nnpack|qengine", name)
    gpu = re.search(
        "cuda|cudnn|blas|linalg|carveout|priority|efficient|fa[34]|native_aot|overrideable", name
    )
    return bool(host if device.type == "cuda" else gpu)


@pytest.mark.filterwarnings("ignore:.*(experimental|Anomaly|[dD]etermin)")
@pytest.mark.parametrize("name", GUARDED)
def test_a_switch_gets_a_graph_of_its_own(device, rand, name):
    if not hasattr(C, name.partition(":")[0]):
        pytest.skip("This PyTorch has no such switch.")
    try:
        with GUARDED[name]():
            pass
    except RuntimeError as error:
        pytest.skip(f"This build cannot set it: {error}")

    def program(wrap):
        if is_for_other_device(name, device):  # it then matters only to code that might ask
            fast = wrap(lambda x: x.softmax(0) + torch.backends.cuda.is_built())
        else:
            fast = wrap(lambda x: x.softmax(0))
        x = rand(4, 4)
        with UNDER.get(name, torch.no_grad)():
            yield from calls_around(fast, x, GUARDED[name])

    assert as_eager(program, replays=10).captures == 2


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize(
    "name",
    [
        "_get_math_sdp_allow_fp16_bf16_reduction",
        "_get_sdp_priority_order",
        "_get_blas_preferred_backend",
    ],
)
def test_attention_follows_its_switches(device, rand, name):
    if is_for_other_device(name, device):
        pytest.skip("Only a GPU heeds it.")

    def program(wrap):
        fast = wrap(lambda x: scaled_dot_product_attention(x, x, x))
        heads = (2,) if "priority" in name else ()  # with three axes it is matrix products
        yield from calls_around(fast, rand(2, *heads, 32, 16).bfloat16(), GUARDED[name])

    assert as_eager(program, replays=10).captures == 2


def test_the_fast_path_of_attention_layers(device, rand):
    def program(wrap):
        layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).to(device).eval()
        get, put = backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled
        # A rehearsal's function mode would turn the layer's fast path off.
        fast = wrap(layer if device.type == "cuda" else lambda x: x.softmax(0) + get())
        yield from calls_around(fast, rand(2, 4, 8), partial(switched, get, put, False))

    assert as_eager(program, replays=10).captures == 2


@pytest.mark.paths("native")
def test_the_order_of_an_einsum(rand):
    pytest.importorskip("opt_einsum")

    def program(wrap):
        fast = wrap(lambda x: torch.einsum("ij,jk,k->i", x, x, x[0]))
        yield from calls_around(fast, rand(8, 8), partial(backends.opt_einsum.flags, False))

    assert as_eager(program, replays=10).captures == 2


def test_operators_written_in_python(rand):
    native = pytest.importorskip("torch.backends.python_native")

    def program(wrap):
        fast = wrap(lambda x: x.softmax(0) + torch.backends.cuda.is_built())
        yield from calls_around(fast, rand(4), partial(native.operations_disabled, "bmm"))

    assert as_eager(program, replays=10).captures == 2


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_the_default_tensor_type(gpu):
    fast, x = ug.graphed(lambda x: x.softmax(0) + torch.empty(0).is_cuda), torch.ones(1, device=gpu)
    try:
        for kind, expected in ((torch.FloatTensor, 1), (torch.cuda.FloatTensor, 2)):
            torch.set_default_tensor_type(kind)
            assert [fast(x).item() for _ in range(3)] == [expected] * 3
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert fast.stats().replays == 4
