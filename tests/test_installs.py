"""Each kind of install, into a clean environment outside the checkout. `tox -e installs`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not os.environ.get("TEST_INSTALLS"), reason="tox -e installs")


def run(*command, cwd, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("UNIGRAPH", "PYTHON"))}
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
    assert ("was not built" in run(scripts / "unigraph", "doctor", cwd=tmp_path)) != compiler


def test_the_example_backend_passes_the_conformance_suite(clone, tmp_path):
    example = clone / "examples" / "backend"
    scripts = install(tmp_path, f"{clone}[test]", example)
    shutil.copy(example / "test_metered.py", tmp_path)
    summary = run(scripts / "pytest", "-q", "test_metered.py", cwd=tmp_path).splitlines()[-1]
    assert int(summary.split()[0]) > 100 and "passed" in summary
