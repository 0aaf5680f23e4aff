import re
from pathlib import Path

from unigraph.testing import ConformanceSuite
from unigraph.testing.features import FEATURES


def documented_features():
    """Read the manual's table. The `cuda` backend's arrays are unigraph's own."""
    page = (Path(__file__).parents[1] / "docs/backends.md").read_text()
    table = re.search(r"^\| Feature \|.*?\n\n", page, re.MULTILINE | re.DOTALL)[0]
    head, _, *rows = [line.strip("| ").split(" | ") for line in table.strip().splitlines()]
    packages = [each.strip("`").replace("cuda", "unigraph") for each in head[1:]]
    answers = {"yes": True, "no": False, "-": None}
    return {
        re.match(r"\[(.*)\]", name)[1]: dict(
            zip(packages, map(answers.__getitem__, cells), strict=True)
        )
        for name, *cells in rows
    }


class TestConformance(ConformanceSuite):
    features = documented_features()


def test_the_manual_answers_for_each_feature_wherever_it_can_be_used():
    assert TestConformance.features.keys() == FEATURES.keys()
    for name, answers in TestConformance.features.items():
        answered = {package for package, answer in answers.items() if answer is not None}
        assert answered == set(FEATURES[name].libraries or answers)
