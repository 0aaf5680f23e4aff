"""The overrides that keep eager's formulas are registered once."""

import subprocess
import sys

import pytest

pytest.importorskip("torch")


def test_two_threads_make_their_first_calls_together():
    code = """if True:
        import contextlib, threading
        from concurrent.futures import ThreadPoolExecutor
        from unigraph_torch import formulas, overrides

        both, register = threading.Barrier(2), overrides.register

        def together(*args):
            with contextlib.suppress(threading.BrokenBarrierError):
                both.wait(0.5)
            return register(*args)

        overrides.register = together
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(lambda _: formulas.install(), range(2))
        assert first is second
    """
    subprocess.run([sys.executable, "-c", code], check=True)
