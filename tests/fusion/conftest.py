import dataclasses
import os
import shutil

import pytest

from emulator import emulated
from unigraph.fusion import prover
from unigraph.runner.passes import fusion, optimize
from unigraph_cpu.device import HostDevice

pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def fusion_wins(monkeypatch, passes_must_work):
    """Whatever the times, and with no check of the whole graph to hide a fault behind."""
    monkeypatch.setattr(optimize, "time_ratio", lambda *_: 1.0)
    monkeypatch.setattr(optimize.Optimizer, "_parallel", lambda _, serial: serial)


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(fusion, "gives_same_bits", lambda _: True)


@pytest.fixture
def last_formulas(monkeypatch):
    """Has the `cpu` backend take each rule's last formula, which newer releases follow."""
    monkeypatch.setattr(fusion, "assume_rules", lambda flow: prover._choosing(flow, lambda _: -1))


@pytest.fixture
def emulation(monkeypatch, unchecked):
    if not shutil.which("g++"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("g++ is missing.")
    launch = HostDevice.launch

    def launch_emulated(device, kernel, arguments, stream):
        kernel = dataclasses.replace(kernel, reference=emulated(kernel, arguments))
        launch(device, kernel, arguments, stream)

    monkeypatch.setattr(HostDevice, "launch", launch_emulated)
