"""`unigraph doctor`: what can run here, why the rest cannot, and which setting decides."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any

import unigraph
from unigraph import config
from unigraph.backend import registry, selection
from unigraph.cli import launcher, rules
from unigraph.driver import gpu, kernel_cache, nvrtc, strays
from unigraph.driver.api import Version, bindings_version, driver_info, driver_version
from unigraph.errors import BackendUnavailableError, ConfigError, UnigraphError

_DISTRIBUTIONS = {"cuda": "cuda-bindings", "cpu": "numpy"}


def _known(getter: Callable[[], Version]) -> str | None:
    try:
        return str(getter())
    except UnigraphError:
        return None


def _driver() -> dict[str, Any]:
    report: dict[str, Any] = {"cuda_version": _known(driver_version)}
    report["bindings_version"] = _known(bindings_version)
    try:
        info = driver_info()
    except BackendUnavailableError as error:
        return report | {"devices": [], "reason": error.reason, "remedy": error.remedy}
    devices = [
        {
            "index": index,
            "name": gpu.device_name(index),
            "compute_capability": "{}.{}".format(*gpu.compute_capability(index)),
        }
        for index in range(info.device_count)
    ]
    return report | {"devices": devices, "reason": None, "remedy": None}


def _nvrtc(devices: list[dict[str, Any]]) -> dict[str, Any]:
    """It is tried for each GPU, since it may be too new for the driver or too old for the card."""
    report = {"version": _known(nvrtc.version), "error": None}
    try:
        nvrtc.version()
        for device in devices:
            nvrtc.check_fits(driver_info().version)
            capability = gpu.compute_capability(device["index"])
            nvrtc.compile_afresh("__global__ void trial() {}", "trial", capability)
    except UnigraphError as error:
        report["error"] = str(error)
    return report


def _kernel_cache() -> dict[str, Any]:
    try:
        folder = kernel_cache.folder()
    except ConfigError as error:
        return {"folder": None, "error": str(error)}
    return {"folder": folder and str(folder), "error": None}


def _version(name: str) -> str | None:
    if framework := registry.entries()[name].framework:
        version = getattr(sys.modules.get(framework), "__version__", None)
        return version and str(version)
    points = metadata.entry_points(group="unigraph.backends", name=name)
    if name not in _DISTRIBUTIONS:
        return next((point.dist.version for point in points if point.dist), None)
    try:
        return metadata.version(_DISTRIBUTIONS[name])
    except metadata.PackageNotFoundError:
        return None


def _backend(name: str) -> dict[str, Any]:
    report: dict[str, Any] = {"usable": True, "reason": None, "remedy": None, "caveats": []}
    try:
        report["caveats"] = registry.load(name).caveats()
    except BackendUnavailableError as error:
        report |= {"usable": False, "reason": error.reason, "remedy": error.remedy}
    except UnigraphError as error:
        report |= {"usable": False, "reason": str(error).rstrip(".")}
    return {"version": _version(name), **report}


def _selection() -> dict[str, Any]:
    report: dict[str, Any] = dict.fromkeys(("backend", "setting", "source", "mode", "error"))
    try:
        setting = selection.setting_in_force()
        report |= {"source": setting.source, "setting": registry.name_in(setting)}
        report["mode"] = config.capture_mode()
        if overridden := config.from_file("backend"):
            registry.name_in(overridden)
        report["backend"] = (selection.named_backend() or selection.automatic_backend()[0]).name
    except (ConfigError, BackendUnavailableError) as error:
        report["error"] = str(error)
    return report


def _problem(report: dict[str, Any]) -> str:
    return " ".join(f"{report[part]}." for part in ("reason", "remedy") if report[part])


def _line(title: str, *parts: str | None) -> str:
    return f"{title:8} " + ". ".join(filter(None, parts))


def _text(report: dict[str, Any]) -> str:
    driver, chosen = report["driver"], report["selection"]
    version, compiler = driver["cuda_version"], report["nvrtc"]
    lines = [f"unigraph {report['unigraph']}", ""]
    lines.append(_line("Driver", version and f"CUDA {version}", _problem(driver)))
    lines.append(_line("Bindings", driver["bindings_version"] or "none"))
    lines.append(_line("NVRTC", compiler["version"], compiler["error"]))
    cache = report["kernel_cache"]
    lines.append(_line("Cache", cache["error"] or cache["folder"] or "off"))
    missing = report["cupti"]["reason"]
    lines.append(_line("CUPTI", f"not in use: {missing}" if missing else "found"))
    for device in driver["devices"]:
        lines.append(
            "GPU {index}    {name}, compute capability {compute_capability}".format(**device)
        )
    lines.append("")
    for name, backend in report["backends"].items():
        state = "usable" if backend["usable"] else f"not usable. {_problem(backend)}"
        lines.append(f"{name:8} {backend['version'] or '-':14} {state}")
        lines += (f"{'':23} Warning: {caveat}" for caveat in backend["caveats"])
    lines.append("")
    lines += rules.lines(report["fusion"], has_compiler=not compiler["error"])
    path, reason = report["launcher"].values()
    lines.append(f"Launcher {path}" + (f", since {reason}" if reason else ""))
    if chosen["error"]:
        lines.append(f"Error    {chosen['error']}")
    else:
        lines.append("Backend  {backend} ({setting}, from {source})".format(**chosen))
        if (chosen["backend"], chosen["setting"]) == ("cpu", "auto"):
            lines.append("         graphed runs eagerly. To rehearse it, set UNIGRAPH_BACKEND=cpu.")
        lines.append(f"Mode     {chosen['mode']}")
    return "\n".join(lines)


def run(as_json: bool) -> int:
    chosen = _selection()  # first, since `auto` looks at what is imported
    driver = _driver()
    reason = launcher.why_not_native(chosen["backend"] or "cpu")
    report: dict[str, Any] = {
        "unigraph": unigraph.__version__,
        "driver": driver,
        "nvrtc": _nvrtc(driver["devices"]),
        "kernel_cache": _kernel_cache(),
        "cupti": {"reason": strays.why_no_tracer() if driver["devices"] else "there is no GPU"},
        "backends": {name: _backend(name) for name in registry.entries()},
        "launcher": {"path": "python" if reason else "native", "reason": reason},
        "selection": chosen,
    }
    versions = {name: each["version"] for name, each in report["backends"].items()}
    report["fusion"] = rules.report(versions, [each["name"] for each in driver["devices"]])
    print(json.dumps(report, indent=2) if as_json else _text(report))
    return 1 if chosen["error"] or report["kernel_cache"]["error"] else 0
