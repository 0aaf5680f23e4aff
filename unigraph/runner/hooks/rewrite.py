"""Compiles the hooked form of a function's code, from its source."""

from __future__ import annotations

import ast
import functools
import linecache
import math
import warnings
import weakref
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any, NamedTuple

from unigraph.runner.hooks.site import Site, Span, Syntax

_MARK = "unigraph's site "
_CONVERSIONS = {ord("s"): "str", ord("r"): "repr", ord("a"): "ascii"}
_VALUE_FUNCTIONS = frozenset(("float", "int", "len", "str", "repr", "format", "join", "dumps"))
_VALUE_FUNCTIONS |= {name for name in vars(math) if not name.startswith("_")}
_MAY_TAKE_TRACERS = frozenset(("get", "float32", "float64", "int32", "int64"))  # hooked on demand
_NAMING = frozenset(("getattr", "hasattr", "setattr", "delattr"))  # they need real text
_CALLEES = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)
_UNHOOKED_FIELDS = ("annotation", "returns", "type_params", "keys")


class _Version(NamedTuple):
    code: CodeType
    asked: frozenset[Span]


_latest: dict[int, _Version] = {}  # by the id of the original, which is not held
_originals: dict[int, weakref.ref[CodeType]] = {}  # by the id of the hooked code


def original_of(code: CodeType) -> CodeType:
    reference = _originals.get(id(code))
    return (reference and reference()) or code


def latest_of(code: CodeType) -> CodeType:
    """Return the hooked form of an original, which has every site that was ever asked for."""
    return _latest[id(code)].code if id(code) in _latest else code


def sites_in(file: str, namespace: dict[str, Any]) -> list[Site]:
    """Return all that could be hooked in a file. It is empty if there is no source."""
    return _rewritten(_source(file, namespace), file, frozenset())[1]


def can_hook(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Return whether there is a source that still compiles to exactly this code."""
    return (
        code in _rewritten(_source(code.co_filename, namespace), code.co_filename, frozenset())[0]
    )


def hook(code: CodeType, namespace: dict[str, Any], asked: Collection[Span]) -> bool:
    """Make the hooked form of some code, or add sites to it. Return whether that is possible.

    Most calls and subscripts are left as they are unless their spans are in `asked`, since the
    guards infer what code reads and writes from its bytecode, which a site obscures.
    """
    known = _latest.get(id(code))
    spans = frozenset(asked).union(known.asked if known else ())
    if not known or spans != known.asked:
        file = code.co_filename
        if not (version := _rewritten(_source(file, namespace), file, spans)[0].get(code)):
            return False
        if not known:
            weakref.finalize(code, _latest.pop, id(code), None).atexit = False
        _latest[id(code)] = _Version(_paired(code, version), spans)
    return True


def _source(file: str, namespace: dict[str, Any]) -> str:
    return "".join(linecache.getlines(file, namespace))


def _paired(code: CodeType, version: CodeType) -> CodeType:
    """Return a copy of hooked code that `original_of` maps to `code`, nested functions included."""
    nested = iter(_nested(code))
    constants = (_paired(next(nested), e) if type(e) is CodeType else e for e in version.co_consts)
    version = version.replace(co_consts=tuple(constants))
    _originals[id(version)] = weakref.ref(code)
    weakref.finalize(version, _originals.pop, id(version), None).atexit = False
    return version


@functools.lru_cache(maxsize=16)
def _rewritten(
    source: str, file: str, asked: frozenset[Span]
) -> tuple[dict[CodeType, CodeType], list[Site]]:
    """Return the hooked code of each function in a file, by its original; and all the sites."""
    rewriter = _Rewriter(file, asked)
    # The import has shown the file's warnings. `catch_warnings` would have all others shown again.
    filters: Any = warnings.filters
    filters.insert(0, ignored := ("ignore", None, Warning, file.removesuffix(".py"), 0))
    try:
        original = compile(tree := ast.parse(source, file), file, "exec", dont_inherit=True)
        tree = ast.fix_missing_locations(rewriter.visit(tree))
        rewritten = _with_sites(compile(tree, file, "exec", dont_inherit=True), rewriter.sites)
        return dict(_pairs(original, rewritten)), list(rewriter.sites.values())
    except (SyntaxError, ValueError, RecursionError):
        return {}, []
    finally:
        if ignored in filters:
            filters.remove(ignored)


def _nested(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if type(each) is CodeType]


def _pairs(original: CodeType, rewritten: CodeType) -> Iterator[tuple[CodeType, CodeType]]:
    for pair in zip(_nested(original), _nested(rewritten), strict=True):
        if len({(each.co_qualname, each.co_firstlineno, each.co_freevars) for each in pair}) > 1:
            raise ValueError("the compiler has put the functions in another order")
        yield pair
        yield from _pairs(*pair)


def _with_sites(code: CodeType, sites: dict[str, Site]) -> CodeType:
    """Put the sites in place of their marks, since a syntax tree can hold only plain constants."""

    def filled(value: Any) -> Any:
        if type(value) is CodeType:
            return _with_sites(value, sites)
        return sites.get(value, value) if type(value) is str else value

    return code.replace(co_consts=tuple(map(filled, code.co_consts)))


def _span_of(node: ast.expr) -> Span:
    return Span((node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0))


class _Rewriter(ast.NodeTransformer):
    """Routes a file's calls, formatting, subscripts and `with` statements through sites.

    It keeps each node's place in the source, and the order of evaluation.
    """

    def __init__(self, file: str, asked: frozenset[Span]) -> None:
        self.sites: dict[str, Site] = {}
        self._file, self._asked = file, asked
        self._discarded: ast.expr | None = None  # the latest expression statement's value

    def _add(self, node: ast.expr, syntax: Syntax) -> tuple[str, Site]:
        mark = f"{_MARK}{len(self.sites)}"
        self.sites[mark] = Site(self._file, _span_of(node), syntax, node is self._discarded)
        return mark, self.sites[mark]

    def _is_hooked(self, site: Site) -> bool:
        return not site.is_optional or site.span in self._asked

    def _calling(self, mark: str, name: str, at: ast.expr, *operands: Any) -> ast.expr:
        method = ast.Attribute(ast.Constant(mark), name, ast.Load())
        return ast.copy_location(ast.Call(method, list(operands), []), at)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        kept = {name: vars(node).pop(name) for name in _UNHOOKED_FIELDS if name in vars(node)}
        node = super().generic_visit(node)
        vars(node).update(kept)
        return node

    def visit_TemplateStr(self, node: ast.AST) -> ast.AST:
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        self._discarded = node.value
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        callee = node.func
        name = getattr(callee, "id", None) or getattr(callee, "attr", "")
        if name in _NAMING:
            return node
        if not isinstance(callee, _CALLEES):
            return self.generic_visit(node)
        mark, site = self._add(node, Syntax.CALL)
        given = (*node.args, *(each.value for each in node.keywords))
        named = (each for each in given if isinstance(each, ast.Name | ast.Attribute))
        site.callee, site.arguments = _span_of(callee), [_span_of(each).start for each in named]
        site.is_optional = name not in _VALUE_FUNCTIONS
        site.takes_tracers = name in _MAY_TAKE_TRACERS or not site.is_optional
        self.generic_visit(node)
        if self._is_hooked(site):
            hooked = ast.Subscript(ast.Constant(mark), node.func, ast.Load())
            node.func = ast.copy_location(hooked, callee)
        return node

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        mark, site = self._add(manager := node.context_expr, Syntax.WITH)
        site.is_discarded = node.optional_vars is None
        node.context_expr = self._calling(mark, "context", manager, self.visit(manager))
        return node

    def visit_AsyncWith(self, node: ast.AsyncWith) -> ast.AST:
        return node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        fields = [each for each in node.values if isinstance(each, ast.FormattedValue)]
        if not fields:
            return node
        mark, _ = self._add(node, Syntax.TEXT)

        def formatted(part: ast.expr) -> ast.expr:
            if not isinstance(part, ast.FormattedValue):
                return part
            value = self.visit(part.value)
            if conversion := _CONVERSIONS.get(part.conversion):
                value = self._calling(mark, conversion, node, value)
            spec = self.visit(part.format_spec) if part.format_spec else ast.Constant("")
            return self._calling(mark, "format", node, value, spec)

        parts = ast.Tuple(list(map(formatted, node.values)), ast.Load())
        return self._calling(mark, "join", node, parts)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        is_text = type(getattr(node.left, "value", None)) is str
        self.generic_visit(node)
        if not isinstance(node.op, ast.Mod) or isinstance(node.right, ast.Constant):
            return node
        mark, site = self._add(node, Syntax.TEXT)
        site.is_optional = not is_text
        if not self._is_hooked(site):
            return node
        return self._calling(mark, "mod", node, node.left, node.right)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        is_lookup = not isinstance(node.slice, ast.Constant | ast.Slice | ast.Tuple | ast.JoinedStr)
        node.value = self.visit(node.value)
        if not isinstance(node.slice, ast.JoinedStr):  # a key has to be real text
            node.slice = self.visit(node.slice)
        if is_lookup and isinstance(node.ctx, ast.Load):
            mark, site = self._add(node, Syntax.SUBSCRIPT)
            site.is_optional = True
            if self._is_hooked(site):
                return self._calling(mark, "getitem", node, node.value, node.slice)
        return node
