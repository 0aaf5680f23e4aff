"""Generated programs over Python state: where it lives, how it is read, and when it changes."""

import random
import re
import textwrap
import types

import pytest
import torch

import unigraph as ug

PRELUDE = """
import collections, contextvars, dataclasses, functools, operator, threading, types
import numpy as np, torch

class Plain: pass
class Slotted: __slots__ = ("value", "other")
class Proxy:
    def __init__(self, target): vars(self)["target"] = target
    def __getattr__(self, name): return getattr(self.target, name)
    def __setattr__(self, name, value): setattr(self.target, name, value)
class Backed:
    value = property(lambda self: self._kept, lambda self, new: setattr(self, "_kept", new))
"""
OBJECTS = [
    *("Plain()", "Slotted()", "Proxy(Plain())", "Backed()", "types.SimpleNamespace()"),
    *("type('Class', (), {})", "types.ModuleType('module')", "threading.local()"),
    *("torch.nn.Module()", "torch.zeros(1, device=DEVICE)", "lambda: None"),
    "dataclasses.make_dataclass('Record', [])()",
]
HOLDERS = [  # how it is stored under the name N, and the expression that gets it back
    ("N = OBJECT", "N"),
    ("N = {'a': OBJECT}", "N['a']"),
    ("N = [0, (OBJECT,)]", "N[1][0]"),
    ("N = collections.deque([OBJECT])", "N[-1]"),
    ("N = collections.UserDict(a=OBJECT)", "N['a']"),
    ("N = collections.ChainMap({}, {'a': OBJECT})", "N['a']"),
    ("N = types.MappingProxyType({'a': OBJECT})", "N['a']"),
    ("N = Plain(); N.inner = OBJECT", "N.inner"),
    ("N = type('Base', (), {'inner': [OBJECT]})()", "N.inner[0]"),
    ("N = (lambda kept: lambda: kept)(OBJECT)", "N()"),
    ("N = lambda kept=OBJECT: kept", "N()"),
    ("N = functools.partial(lambda kept: kept, OBJECT)", "N()"),
    ("N = functools.cache(lambda: OBJECT); N()", "N()"),
    ("N = contextvars.ContextVar('N'); N.set(OBJECT)", "N.get()"),
    ("N = {'a': OBJECT}.get", "N('a')"),
    ("N = OBJECT", "globals()['N']"),
]
READS = [  # and whether they leave the object's other attributes alone
    ("IT.value", True),
    ("getattr(IT, 'value', 0)", True),
    ("(lambda o: o.value)(IT)", True),
    ("sum(o.value for o in [IT])", True),
    ("[getattr(o, n) for o in [IT] for n in ['VALUE'.lower()]][0]", True),
    ("(lambda o: getattr(o, 'VALUE'.lower()))(IT)", False),
    ("operator.attrgetter('VALUE'.lower())(IT)", False),
]
CALLS = 14


def generate(rng):
    """A module's source, and whether a change that it cannot see must leave its graph alone."""
    lines, terms, is_exact = [PRELUDE], [], True
    for number in range(rng.randint(1, 3)):
        name, (store, get), (read, is_named) = f"n{number}", *map(rng.choice, (HOLDERS, READS))
        made = rng.choice(OBJECTS)
        it = get.replace("N", name)
        lines.append(store.replace("N", name).replace("OBJECT", f"({made})"))
        lines.append(f"def set{number}(name, new): setattr({it}, name, new)")
        lines.append(f"set{number}('value', 1.0); set{number}('other', 0)")
        lines.append(f"def get{number}(): return {read.replace('IT', it)}")
        terms.append(f"get{number}()" if rng.random() < 0.5 else read.replace("IT", it))
        is_exact &= is_named and not any(kind in made for kind in ("Slotted", "local", "Proxy"))
    body = f"y = x * {terms[0]}\n"
    for term in terms[1:]:
        body += rng.choice([f"y = y + {term}\n", f"if {terms[0]} > 1: y = y - {term}\n"])
    counts = rng.random() < 0.15
    body += "set0('value', get0() + 1)\n" * counts
    is_exact &= not (counts and "nn.Module" in lines[1])  # its __setattr__ opens its __dict__
    lines.append(f"def function(x):\n{textwrap.indent(body, '    ')}    return y")
    return "\n".join(lines), len(terms), counts, is_exact and "globals" not in "".join(lines)


def run(source, changes, wrap, device):
    module = types.ModuleType("generated")
    module.DEVICE = device
    exec(source, vars(module))
    function, results = wrap(module.function), []
    for call in range(CALLS):
        for number, name, value in changes.get(call, ()):
            getattr(module, f"set{number}")(name, value)
        results += [function(torch.full((3,), call + 1.0, device=device)).tolist(), module.get0()]
    return results, function


@pytest.mark.paths("native", "python")
@pytest.mark.parametrize("batch", range(4))
def test_generated_state(device, batch):
    for seed in range(40 * batch, 40 * batch + 40):
        rng = random.Random(seed)
        source, count, counts, is_exact = generate(rng)
        moments = rng.sample(range(1, CALLS), rng.randint(0, 2))
        changes = {at: [(rng.randrange(count), "value", at + 2.0)] for at in moments}
        for at in range(CALLS) if is_exact else ():
            changes.setdefault(at, []).append((rng.randrange(count), "other", at))
        expected, _ = run(source, changes, lambda function: function, device)
        actual, fast = run(source, changes, ug.graphed(fallback="silent"), device)
        stats = fast.stats()
        context = f"{stats}\nseed {seed}\n{source}\n{changes}"
        assert actual == expected, context
        if counts and re.search(r"^n0 = .*(Slotted|local|'Class')", source, re.MULTILINE):
            assert "each call changes state" in str(stats.reasons), context
        else:  # a number is carried once it has changed twice, and that takes eager calls
            twice = len(moments) > len({changes[at][0][0] for at in moments})
            assert stats.replays >= CALLS - 1 - len(moments) - twice - 2 * counts, context
