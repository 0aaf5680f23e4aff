import json

import pytest

from processes import NO_GPU, output, python
from unigraph.testing import BackendTests


def test_doctor_passes_without_a_gpu(tmp_path):
    report = json.loads(output("-m", "unigraph", "doctor", "--json", cwd=tmp_path, **NO_GPU))
    assert report["driver"]["devices"] == []
    assert (report["selection"]["backend"], report["selection"]["setting"]) == ("cpu", "auto")
    for name, backend in report["backends"].items():
        assert backend["usable"] == (name == "cpu")
        assert backend["usable"] or (backend["reason"] and backend["remedy"])


@pytest.mark.parametrize(("backend", "status"), [("cpu", 0), ("cuda", 1), ("cdua", 1)])
def test_doctor_names_the_setting(tmp_path, backend, status):
    (tmp_path / "unigraph.toml").write_text(f'backend = "{backend}"')
    result = python("-m", "unigraph", "doctor", cwd=tmp_path, **NO_GPU)
    assert result.returncode == status
    assert str(tmp_path / "unigraph.toml") in result.stdout
    assert "Traceback" not in result.stderr


def test_demo_says_that_it_rehearses(tmp_path):
    assert "rehearsal" in output("-m", "unigraph", "demo", cwd=tmp_path, **NO_GPU)
    assert (tmp_path / "unigraph-demo.dot").exists()


def test_demo_refuses_an_unusable_backend(tmp_path):
    result = python("-m", "unigraph", "demo", "--backend", "cuda", cwd=tmp_path, **NO_GPU)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)


class TestOnEachBackend(BackendTests):
    def test_demo(self, backend, tmp_path):
        dot = tmp_path / "demo.dot"
        assert "bit for bit" in output(
            "-m", "unigraph", "demo", "--backend", backend.name, "--dot", dot
        )
        assert dot.read_text().count("->") == 47
