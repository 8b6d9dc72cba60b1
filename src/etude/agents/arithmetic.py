"""Exact arithmetic on text, for the calculator tool. Nothing is ever executed."""

import ast
import operator
import re
from fractions import Fraction

MAX_LENGTH = 200

_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+")
_ALLOWED = re.compile(r"[0-9.+\-*/() ]+")
_BINARY = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def calculate(expression: str) -> Fraction:
    """The value of decimals joined by + - * / and brackets; ValueError for anything else."""
    if len(expression) > MAX_LENGTH or not _ALLOWED.fullmatch(expression):
        raise ValueError(f"not arithmetic: {expression!r:.60}")
    numbers = [Fraction(text) for text in _NUMBER.findall(expression)]
    # The parser sees each number's index, so that 0.1 stays exact and 007 is a number.
    indices = iter(range(len(numbers)))
    skeleton = _NUMBER.sub(lambda _: f" {next(indices)} ", expression).strip()
    try:
        return _value(ast.parse(skeleton, mode="eval").body, numbers)
    except (SyntaxError, ZeroDivisionError) as error:
        raise ValueError(f"no value: {expression!r}") from error


def _value(node: ast.expr, numbers: list[Fraction]) -> Fraction:
    match node:
        case ast.Constant(int(index)):
            return numbers[index]
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, numbers)
        case ast.UnaryOp(ast.UAdd(), operand):
            return _value(operand, numbers)
        case ast.BinOp(left, sign, right) if type(sign) in _BINARY:
            return Fraction(_BINARY[type(sign)](_value(left, numbers), _value(right, numbers)))
    raise SyntaxError("only + - * / and brackets are allowed")


def format_number(value: Fraction) -> str:
    """Writes four decimal places at most, without trailing zeros."""
    scaled = round(value * 10_000)
    whole, decimals = divmod(abs(scaled), 10_000)
    return f"{'-' * (scaled < 0)}{whole}.{decimals:04}".rstrip("0").rstrip(".")
