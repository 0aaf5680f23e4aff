"""Without a GPU, a CUDA build can still say whether the private names that we use exist."""

import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
private = pytest.importorskip("unigraph_torch.private")

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of PyTorch")


def test_every_name_in_pytorchs_core_exists():
    source = "".join(path.read_text() for path in Path(private.__file__).parent.rglob("*.py"))
    names = set(re.findall(r"\b(?:torch\._C|core)\.([\w.]*\w)", source))
    missing = []
    for name in names:
        value = torch._C
        for part in name.split("."):
            value = getattr(value, part, None)
        missing += [name] * (value is None)
    assert len(names) > 30 and missing == []
