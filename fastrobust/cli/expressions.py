"""Reads text such as ``ATVR(Linf(8/255), lam=0.5)``. It can name only this library's own values."""

import ast
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass, replace
from typing import Any

import fastrobust as fr
from fastrobust.checks import suggest

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
NAMES: dict[str, Any] = {
    **{name: value for name in fr.__all__ if isinstance(value := getattr(fr, name), type)},
    **{name: getattr(fr.presets, name) for name in fr.presets.__all__},
    "input_of": fr.input_of,
    "load": fr.models.load,
    "replace": replace,
    "true": True,
    "false": False,
}
for _name in (
    "accelerate",
    "Attack",
    "Callback",
    "Classifier",
    "FallbackError",
    "Noise",
    "Report",
    "Threat",
):
    del NAMES[_name]
_FOLDED = {name.lower(): value for name, value in NAMES.items()}


def _value(node: ast.expr, values: Mapping[str, Any]) -> Any:
    def inner(child: ast.expr) -> Any:
        return _value(child, values)

    match node:
        case ast.Constant(constant):
            return constant
        case ast.Name(name) if name in values:
            return values[name]
        case ast.Name(name) if name.lower() in _FOLDED:
            return _FOLDED[name.lower()]
        case ast.Name(name):
            raise ValueError(f"{name!r} is not known.{suggest(name, [*values, *NAMES])}")
        case ast.List(items) | ast.Tuple(items):
            return [inner(item) for item in items]
        case ast.Dict(keys, items) if None not in keys:
            return {inner(k): inner(item) for k, item in zip(keys, items, strict=True) if k}
        case ast.IfExp(test, body, other):
            if not isinstance(choice := inner(test), bool):
                raise ValueError(f"{ast.unparse(test)} must be true or false, but is {choice!r}.")
            return inner(body if choice else other)
        case ast.UnaryOp(ast.USub(), operand):
            return -inner(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            operands = inner(left), inner(right)
            if not all(isinstance(each, int | float | fr.Objective) for each in operands):
                raise ValueError("only numbers and objectives take arithmetic.")
            return _OPERATORS[type(sign)](*operands)
        case ast.Attribute(owner, name) if not name.startswith("_") and is_dataclass(inner(owner)):
            return getattr(inner(owner), name)
        case ast.Subscript(owner, key):
            return inner(owner)[inner(key)]
        case ast.Call(ast.Name() as function, args, keywords) if all(k.arg for k in keywords):
            options = {str(keyword.arg): inner(keyword.value) for keyword in keywords}
            return inner(function)(*map(inner, args), **options)
    raise ValueError(f"{ast.unparse(node)} is no number, list or call of a name such as Linf.")


def read(text: str, values: Mapping[str, Any] | None = None) -> Any:
    """`values` are further names that the text may use."""
    try:
        return _value(ast.parse(text.strip(), mode="eval").body, values or {})
    except SyntaxError as error:
        raise ValueError(f"In {text!r}: {error.msg}. Write it like Linf(8/255).") from None
    except (TypeError, ValueError, ArithmeticError, LookupError, AttributeError) as error:
        raise ValueError(f"In {text!r}: {error}") from None


def names_in(text: str) -> set[str]:
    try:
        nodes = ast.walk(ast.parse(text.strip(), mode="eval"))
    except (SyntaxError, ValueError):
        return set()
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def plain(value: Any, values: Mapping[str, Any] | None = None) -> Any:
    """Text that spells numbers, such as ``"8/255"``, as those numbers. The rest stays as it is."""
    if isinstance(value, list):
        return [plain(item, values) for item in value]
    if not isinstance(value, str) or names_in(value) - {*(values or ()), "true", "false"}:
        return value
    try:
        return read(value, values)
    except ValueError:
        return value


class Values(Mapping[str, Any]):
    """A config's own names, each read when it is first needed.

    Text is an expression if it has a bracket, or names only values and this library's classes and
    presets, in their own case. Other text stays text.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given, self._known, self._open = given, dict[str, Any](), set[str]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)

    def __contains__(self, name: object) -> bool:
        return name in self._given

    def _read(self, value: Any) -> Any:
        if not isinstance(value, str):
            return plain(value, self)
        names = names_in(value)
        spelt = "(" in value or "[" in value or (names and names <= {*self, *NAMES})
        return read(value, self) if spelt else plain(value)

    def __getitem__(self, name: str) -> Any:
        if name in self._open:
            raise ValueError(f"the value {name!r} depends on itself.")
        if name not in self._known:
            self._open.add(name)
            try:
                self._known[name] = self._read(self._given[name])
            finally:
                self._open.remove(name)
        return self._known[name]


def named_threat(text: str) -> tuple[str | None, Any]:
    """``Linf(8/255)``, ``wide=Linf(12/255)``, or ``linf=8/255`` for a threat of that name."""
    name, sign, rest = text.partition("=" if "=" in text else ":")
    if not sign or "(" in name:
        return None, read(text)
    value = read(rest)
    return name.strip(), read(f"{name}({rest})") if isinstance(value, int | float) else value
