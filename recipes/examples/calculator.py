"""The tool of grpo-granite-1b-a400m-calculator."""

import ast
import operator

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def calculate(expression: str) -> float:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers with + - * / and brackets, such as 2 * (3 + 4).
    """
    return _value(ast.parse(str(expression).strip(), mode="eval").body)


def _value(node: ast.expr) -> float:
    """A model wrote the expression, so it never goes to `eval`."""
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError("only numbers, brackets and + - * / are known")
