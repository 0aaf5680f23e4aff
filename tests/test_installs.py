"""Each kind of install, into a clean environment outside the checkout. `tox -e installs`."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not os.environ.get("TEST_INSTALLS"), reason="tox -e installs")


def run(*command, cwd, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("UNIGRAPH", "PYTHON"))}
    inherited["UNIGRAPH_CACHE"] = "0"
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=inherited | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    """The tracked files as they are now, in a repository of their own."""
    for name in filter(None, run("git", "ls-files", "-z", cwd=ROOT).split("\0")):
        (target := tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, target)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        run("git", *command, cwd=tmp_path / "clone")
    return tmp_path / "clone"


def install(folder, *requirements, **variables):
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    pip = (sys.executable, "-m", "pip", "--python", "env/bin/python", "install")
    run(*pip, "--no-compile", *requirements, cwd=folder, **variables)
    return folder / "env" / "bin"


@pytest.mark.parametrize("compiler", [True, False])
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_install_runs_the_demo(kind, compiler, clone, tmp_path):
    variables = {} if compiler else {"CC": "no-such-compiler"}
    source = f"git+{clone.as_uri()}"
    if kind != "git":
        run(sys.executable, "-m", "build", f"--{kind}", "-o", "../dist", cwd=clone, **variables)
        (source,) = (tmp_path / "dist").iterdir()
        shutil.rmtree(clone)
    scripts = install(tmp_path, source, **variables)
    assert "bit for bit" in run(scripts / "unigraph", "demo", "--dot", "a.json", cwd=tmp_path)
    run(scripts / "unigraph", "show", "a.json", "-o", "a.html", cwd=tmp_path)
    report = run(scripts / "unigraph", "doctor", cwd=tmp_path)
    assert ("Launcher native" in report, "was not built" in report) == (compiler, not compiler)


@pytest.mark.parametrize("release", ["2.11.0", "2.14.1"])
def test_kernels_compile_with_the_packages_that_pytorch_pins(release, clone, tmp_path):
    """The extra is resolved with PyTorch's CUDA build, and only its small packages installed."""
    uv = (sys.executable, "-m", "uv")
    (tmp_path / "wanted.in").write_text(f"{clone}[torch,test]\ntorch==={release}")
    resolved = run(*uv, "pip", "compile", "--no-annotate", "--no-header", "wanted.in", cwd=tmp_path)
    pins = [line for line in resolved.splitlines() if re.match(r"(nvidia-)?cuda-", line)]
    assert {"cuda-bindings", "nvidia-cuda-nvrtc"} <= {pin.partition("==")[0] for pin in pins}
    run(*uv, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    run(*uv, "pip", "install", "--python", "env", f"{clone}[cuda,test]", *pins, cwd=tmp_path)
    scripts = tmp_path / "env" / "bin"
    report = json.loads(run(scripts / "unigraph", "doctor", "--json", cwd=tmp_path))
    assert (report["nvrtc"]["error"], report["launcher"]["path"]) == (None, "native")
    summary = run(scripts / "pytest", "-q", clone / "tests/driver/test_nvrtc.py", cwd=tmp_path)
    assert int(re.search(r"(\d+) passed", summary)[1]) >= 12


def test_the_example_backend_passes_the_conformance_suite(clone, tmp_path):
    example = clone / "examples" / "backend"
    scripts = install(tmp_path, f"{clone}[test]", example)
    shutil.copy(example / "test_metered.py", tmp_path)
    summary = run(scripts / "pytest", "-q", "test_metered.py", cwd=tmp_path).splitlines()[-1]
    assert int(summary.split()[0]) > 100 and "passed" in summary
