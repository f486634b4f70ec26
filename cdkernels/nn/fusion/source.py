"""Finds a function's syntax tree, and makes sure that it is the code that runs."""

import ast
import bisect
import dis
import functools
import inspect
from types import CodeType
from typing import Any


class Refusal(Exception):
    """Says why a module's forward is left as it is."""


# A function compiled alone differs from one compiled in its file in how it reaches a name or a method.
_PADDING = {"COPY_FREE_VARS", "EXTENDED_ARG", "MAKE_CELL", "NOP", "PUSH_NULL"}
_SAME = {"LOAD_DEREF": "LOAD_GLOBAL", "LOAD_METHOD": "LOAD_ATTR"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def _fingerprint(code: CodeType) -> list[tuple[str, Any]]:
    instructions = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
    offsets = [step.offset for step in instructions]

    def operand(step: dis.Instruction) -> Any:
        if step.opcode in _JUMPS:
            return bisect.bisect_left(offsets, step.argval)
        return None if isinstance(step.argval, CodeType) else repr(step.argval)

    return [(_SAME.get(step.opname, step.opname), operand(step)) for step in instructions]


def _parsed(code: CodeType) -> ast.stmt:
    try:
        text = inspect.getsource(code)
        # Removing the indentation would fail on a comment or a string that has less of it.
        tree: Any = ast.parse(f"if True:\n{text}" if text[0].isspace() else text).body[0]
    except (OSError, SyntaxError) as error:
        raise Refusal(f"the source of {code.co_name} cannot be read") from error
    return tree.body[0] if isinstance(tree, ast.If) else tree


@functools.cache
def definition_of(code: CodeType) -> ast.FunctionDef:
    definition = _parsed(code)
    if not isinstance(definition, ast.FunctionDef):
        raise Refusal(f"{code.co_name} is not a plain function")
    if code.co_flags & inspect.CO_GENERATOR:
        raise Refusal(f"{code.co_name} is a generator")
    if definition.args.vararg or definition.args.kwarg:
        raise Refusal(f"{code.co_name} takes *args or **kwargs, as a decorator's wrapper does")
    try:
        module = compile(ast.Module([definition], []), code.co_filename, "exec")
    except SyntaxError as error:
        raise Refusal(f"{code.co_name} assigns to an enclosing function's variable") from error
    compiled = [constant for constant in module.co_consts if isinstance(constant, CodeType)]
    if _fingerprint(compiled[-1]) != _fingerprint(code):
        raise Refusal(f"the source of {code.co_name} is not the code that runs")
    return definition
