"""The values of a script's variables, and arithmetic on them.

A value may carry *tags*. Each is one private character, which names a place in the script that reads a count
of the job's nodes. Whatever is computed from a tagged value has its tags too, unless the spares cancel out.

A *list tag* marks a list that the spares make longer. Its length has the place's plain tag, and one of its
elements has none.
"""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction

UNKNOWN = "\ufffc"
"""Stands for text that only the running script will know."""

FIRST_TAG = 0xF0000
FIRST_LIST_TAG = 0xF8000
_LIST_TAG = re.compile("[\U000f8000-\U000fefff]")
TAG = re.compile("[\U000f0000-\U000ffffd]")
_UNEVEN = "\U000ffffd"
"""A tag for no place. The value is not in proportion to the count, so dividing by one does not cancel it."""

Variables = dict[str, str]

# Entries of Variables that no script can name.
SHARE = "the spares' share of the nodes"
IS_NEW = "whether the script was written for a job without spares"

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: int(Fraction(left, right)),
    ast.Mod: lambda left, right: left - right * int(Fraction(left, right)),
}
_TESTS = {
    **{f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def tags(text: str) -> str:
    return "".join(dict.fromkeys(TAG.findall(text)))


def untagged(text: str) -> str:
    return TAG.sub("", text)


def without_lists(text: str) -> str:
    return _LIST_TAG.sub("", text)


def list_tags(text: str) -> str:
    return tags("".join(_LIST_TAG.findall(text)))


def counted(text: str) -> str:
    """The tags of a number that is computed from `text`."""
    return tags(_LIST_TAG.sub(lambda tag: chr(ord(tag[0]) - FIRST_LIST_TAG + FIRST_TAG), text))


def repeated(text: str) -> str:
    """The tags of a list whose length depends on `text`."""
    return "".join(chr(ord(tag) - FIRST_TAG + FIRST_LIST_TAG) for tag in counted(text) if tag != _UNEVEN)


def as_number(value: str) -> int | None:
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text := untagged(value)) else None


def mentioned_tags(code: str, variables: Variables) -> str:
    """Of the variables that `code` names. One that it subtracts from is taken to be without the spares."""
    subtraction = "" if IS_NEW in variables else r"(?!}?\"?(?: - |-)[\d$A-Z])"
    names = re.findall(rf"\b\w+\b{subtraction}", code)
    return tags(without_lists("".join(variables.get(name, "") for name in names)))


def calculate(expression: str, variables: Variables) -> str:
    """What `$((expression))` gives. It names its variables without a `$`."""
    try:
        return _evaluate(ast.parse(expression.strip(), mode="eval").body, variables)
    except (SyntaxError, ValueError, MemoryError):
        return UNKNOWN + mentioned_tags(expression, variables)


def _evaluate(node: ast.expr, variables: Variables) -> str:
    match node:
        case ast.Constant(value=int() as value):
            return str(value)
        case ast.Name(id=name):
            return variables.get(name, UNKNOWN)
        case ast.BinOp(op=sign) if type(sign) in _OPERATORS:
            return _apply(sign, _evaluate(node.left, variables), _evaluate(node.right, variables), variables)
    raise ValueError(node)


def _apply(sign: ast.operator, left: str, right: str, variables: Variables) -> str:
    one, other, kept = as_number(left), as_number(right), counted(left + right)
    are_both = tags(left) and tags(right)
    if isinstance(sign, ast.Div) and are_both and _UNEVEN not in kept:  # Such as tasks for each node.
        kept = ""
    is_scaled = isinstance(sign, ast.Mult) or (isinstance(sign, ast.Div) and not tags(right))
    is_even = not are_both if is_scaled else are_both and isinstance(sign, ast.Add | ast.Sub)
    kept = tags(kept + _UNEVEN) if kept and not is_even else kept
    if isinstance(sign, ast.Sub) and tags(left) and IS_NEW not in variables:
        takes_spares_off = one is None or other is None or one * Fraction(variables[SHARE]) == other
        kept = tags(right) if takes_spares_off else kept
    if one is None or other is None or (other == 0 and isinstance(sign, ast.Div | ast.Mod)):
        return UNKNOWN + kept
    return f"{_OPERATORS[type(sign)](one, other)}{kept}"


def deciding_tags(test: list[str], variables: Variables) -> str:
    """Of the counts that would send an `if` or a `case` another way in a job without spares."""
    if test[1:2] == ["in"]:
        return tags(without_lists(test[0]))
    found = ""
    for left, sign, right in zip(test, test[1:], test[2:], strict=False):
        numbers = [number for each in (left, right) if (number := as_number(each)) is not None]
        if sign in _TESTS and len(numbers) == 2 and tags(left + right):
            scales = (1 - Fraction(variables[SHARE]) if tags(each) else 1 for each in (left, right))
            if _TESTS[sign](*numbers) != _TESTS[sign](*map(operator.mul, numbers, scales)):
                found += tags(left + right)
        elif sign in _TESTS and len(numbers) == 1 and (UNKNOWN in left + right):
            # The count is not known. Tests for "none" and "several" seldom depend on the spares.
            is_near = numbers[0] > 1 or (numbers[0] == 1 and Fraction(variables[SHARE]) >= Fraction(1, 2))
            found += without_lists(tags(left + right)) if is_near else ""
    return found
