"""What programs and files may rely on: all that user docs show. Never change a pinned line."""

import dataclasses
import importlib
import inspect
import pydoc
import re
import shutil
from pathlib import Path

import pytest

import unigraph as ug
from processes import output
from unigraph.runner.options import Given

PINNED = Path(__file__).with_name("pinned")
MODULES = {
    "unigraph": None,
    "unigraph.backend": None,
    "unigraph.testing": None,
    "unigraph_torch.fx": "torch",
    "unigraph_torch.compat": "torch",
    "unigraph_paddle.compat": "paddle",
}
PARTLY_DOCUMENTED = ("unigraph.backend", "unigraph.testing", "unigraph_torch.fx")


def signature(function):
    bare = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
    ]
    return re.sub(r"<function .*? at \w+>", "<function>", str(inspect.Signature(bare)))


def is_part_of_the_suite(kind):
    return kind.__name__.endswith("Tests") and kind.__name__ != "BackendTests"


def members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("unigraph")]
    own = [base for base in own if not is_part_of_the_suite(base)]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(names):
        member = getattr(kind, name, None)
        if name == "__init__" and not getattr(kind, "_is_protocol", False):
            yield signature(kind)
        elif not name.startswith(("_", "test_")):
            is_method = inspect.isfunction(member) and not hasattr(member, "_pytestfixturefunction")
            yield f".{name}{signature(member) if is_method else ''}"


def api_of(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.isclass(value):
            bases = (base.__name__ for base in value.__bases__ if not is_part_of_the_suite(base))
            yield f"{name}: {', '.join(bases)}".strip()
            yield from (name + member for member in members(value))
        else:
            yield name + (signature(value) if callable(value) else "")
    if module_name == "unigraph":
        yield from sorted(
            f"graphed: {each.name}={each.default!r}" for each in dataclasses.fields(Given)
        )


@pytest.mark.parametrize("module", MODULES)
def test_names_and_signatures(module):
    pytest.importorskip(MODULES[module] or module)
    present, pinned = set(api_of(module)), (PINNED / f"{module}.txt").read_text().splitlines()
    assert module in PARTLY_DOCUMENTED or not present.difference(pinned)
    for older in set(pinned) - present:  # a signature may only gain parameters at its end
        assert any(each.startswith(f"{older.removesuffix(')')}, ") for each in present), older


def test_help_explains_every_option_with_its_default():
    text = pydoc.render_doc(ug.graphed, renderer=pydoc.plaintext)
    explained = re.findall(r"^    (\w+=\S+)\n        \S", text, re.M)
    assert explained == [f"{each.name}={each.default!r}" for each in dataclasses.fields(Given)]


def test_a_graph_saved_in_version_1_opens_whole():
    found = ug.describe(PINNED / "graph-1.json")
    assert (found.title, found.edges) == ("Every field: é", ((0, 1), (1, 2), (2, 3)))
    assert dataclasses.astuple(found.profile) == (5, 20.5, 1)
    assert [dataclasses.astuple(node) for node in found.nodes] == [
        ("memset", "", None, None, None, 1024, 0, None, None, None, None, None, 1.5),
        ("kernel", "f<int>(int*)", (4, 2, 1), (256, 1, 1), 64, None, 0, "aten::f", "a.py", 7,
         None, None, 3),
        ("eager", "attention", None, None, None, None, 0, None, "a.py", 9, None, None, 20),
        ("conditional", "if", None, None, None, None, 1, None, None, None, None, None, 2),
        ("memcpy", "device to device", None, None, None, 8, 1, None, None, None, 3, 1, None),
    ]  # fmt: skip


@pytest.mark.parametrize("name", ["unigraph", "pyproject"])
def test_a_first_config_file_opens_whole(name, tmp_path):
    shutil.copy(PINNED / f"{name}-1.toml", tmp_path / f"{name}.toml")
    code = "import unigraph as ug; print(ug.get_backend().name, ug.config.capture_mode())"
    assert output("-W", "error", "-c", code, cwd=tmp_path) == "cpu relaxed\n"


if __name__ == "__main__":  # python tests/test_public_api.py MODULE, if all of it is documented
    import sys

    path = PINNED / f"{sys.argv[1]}.txt"
    lines = dict.fromkeys([*path.read_text().splitlines(), *api_of(sys.argv[1])])
    path.write_text("\n".join(lines) + "\n")
