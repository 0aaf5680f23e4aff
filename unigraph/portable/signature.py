"""Reads a kernel's parameters from its CUDA C source."""

from __future__ import annotations

import re
from typing import NamedTuple

_SPELLINGS = {
    "bool": "bool",
    "int8": "char, signed char, int8_t",
    "uint8": "unsigned char, uint8_t",
    "int16": "short, short int, signed short, int16_t",
    "uint16": "unsigned short, unsigned short int, uint16_t",
    "int32": "int, signed, signed int, int32_t",
    "uint32": "unsigned, unsigned int, uint32_t",
    "int64": "long, long int, long long, long long int, signed long long, int64_t, ptrdiff_t",
    "uint64": "unsigned long, unsigned long long, unsigned long long int, uint64_t, size_t",
    "float16": "half, __half",
    "bfloat16": "nv_bfloat16, __nv_bfloat16",
    "float32": "float",
    "float64": "double",
}
_DTYPES = {text: dtype for dtype, texts in _SPELLINGS.items() for text in texts.split(", ")}
_TYPE_WORDS = {word for text in _DTYPES for word in text.split()}
_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict", "__grid_constant__"}
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)


class Parameter(NamedTuple):
    """What the source says for certain. None stands for what it does not."""

    text: str
    dtype: str | None  # of the value, or of what it points to
    is_pointer: bool | None
    is_read_only: bool


UNKNOWN = Parameter("?", None, None, False)


def read_signature(source: str, name: str) -> tuple[Parameter, ...] | None:
    """None where macros, overloads or conditional code leave the parameters in doubt."""
    code = _COMMENT_OR_STRING.sub(" ", source)
    bare_name = re.escape(name.partition("<")[0].rpartition("::")[2].strip())
    macros = set(re.findall(r"#\s*define\s+(\w+)", code))
    found = set()
    for match in re.finditer(
        rf"\b__global__\b[^;{{}}]*?\b{bare_name}\s*\(([^;{{}}]*)\)\s*{{", code
    ):
        texts = _split(match[1])
        if "#" in match[1] or any(text in macros or "(" in text or "..." in text for text in texts):
            return None
        found.add(tuple(_parameter(text, macros) for text in texts))
    return found.pop() if len(found) == 1 else None


def _split(parameters: str) -> list[str]:
    texts, depth = [""], 0
    for character in parameters:
        depth += (character == "<") - (character == ">")
        if character == "," and not depth:
            texts.append("")
        else:
            texts[-1] += character
    return [" ".join(text.split()) for text in texts if text.strip() not in ("", "void")]


def _parameter(text: str, macros: set[str]) -> Parameter:
    declaration = re.sub(r"\b(cuda::)?std::", "", text.partition("=")[0])
    if "<" in declaration or "&" in declaration:
        return UNKNOWN._replace(text=text)
    depth = declaration.count("*") + declaration.count("[")
    words = re.findall(r"\w+", re.split(r"[*\[]", declaration)[0])
    type_words = [word for word in words if word not in _QUALIFIERS]
    if "*" not in declaration and len(type_words) > 1 and type_words[-1] not in _TYPE_WORDS:
        type_words.pop()  # the parameter's name
    dtype = None if depth > 1 or macros & set(type_words) else _DTYPES.get(" ".join(type_words))
    is_pointer = True if depth else False if dtype else None  # a typedef may hide a pointer
    return Parameter(text, dtype, is_pointer, is_read_only=depth == 1 and "const" in words)
