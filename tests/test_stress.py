from importlib.util import find_spec
from pathlib import Path

from processes import output


def test_a_short_rehearsal_of_the_stress_run(choose):
    choose("cpu")
    printed = output(Path(__file__).with_name("stress.py"), "--scale=0.05", "cpu")
    scenarios = 12 if find_spec("torch") else 10
    assert printed.count(": ok") == 5 and printed.count(" MiB") == 2 * scenarios
