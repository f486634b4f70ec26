"""Compiles a changed copy of a function, once its source has proved to be the code that runs."""

import __future__

import ast
import bisect
import dis
import inspect
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any


class Refusal(Exception):
    """Says why a function is left as it is."""


# A function compiled alone differs from one compiled in its file in how it reaches a name or a method.
_PADDING = {"COPY_FREE_VARS", "EXTENDED_ARG", "MAKE_CELL", "NOP", "PUSH_NULL"}
_SAME = {"LOAD_METHOD": "LOAD_ATTR"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_IS_RESUMED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def _fingerprint(code: CodeType) -> list[tuple[str, Any]]:
    instructions = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
    offsets = [step.offset for step in instructions]

    def operand(step: dis.Instruction) -> Any:
        if step.opcode in _JUMPS:
            return bisect.bisect_left(offsets, step.argval)
        # Python 3.11's `dis` does not look up the names of a call's keywords.
        value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        return _fingerprint(value) if isinstance(value, CodeType) else repr(value)

    return [(_SAME.get(step.opname, step.opname), operand(step)) for step in instructions]


def _definition(code: CodeType) -> ast.FunctionDef:
    try:
        lines, first = inspect.getsourcelines(code)
        # Removing the indentation would fail on a comment or a string that has less of it.
        is_indented = lines[0][0].isspace()
        tree: Any = ast.parse("if True:\n" * is_indented + "".join(lines)).body[0]
    except (OSError, SyntaxError, IndexError) as error:
        raise Refusal(f"the source of {code.co_name} cannot be read") from error
    definition = ast.increment_lineno(
        tree.body[0] if is_indented else tree, first - 1 - is_indented
    )
    if not isinstance(definition, ast.FunctionDef) or code.co_flags & _IS_RESUMED:
        raise Refusal(f"{code.co_name} is not a plain function")
    return definition


def _compiled(definition: ast.FunctionDef, function: FunctionType, names: list[str]) -> CodeType:
    """Within a function that has the free variables, and a class for `super()` and private names.

    Neither is run, so no decorator, default or annotation is evaluated. Nor are the imports, which are
    there because Python compiles a long call of a module's function in another way than a method's.
    """
    original, known = function.__code__, function.__globals__
    imports = [f"import {n}\n" for n in original.co_names if type(known.get(n)) is ModuleType]
    scopes = original.co_qualname.split(".")[:-1]
    classes = [
        name
        for name, inner in zip(scopes, [*scopes[1:], ""], strict=False)
        if "<locals>" not in (name, inner)
    ]
    free = [name for name in (*original.co_freevars, *names) if name != "__class__"]
    shell: Any = ast.parse(
        f"{''.join(imports)}def outer({', '.join(free)}):\n class _{classes[-1] if classes else ''}: pass"
    )
    shell.body[-1].body[0].body = [definition]
    flags = original.co_flags & __future__.annotations.compiler_flag
    code = compile(
        ast.fix_missing_locations(shell), original.co_filename, "exec", flags, dont_inherit=True
    )
    for _ in range(3):
        code = [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]
    return code.replace(co_qualname=original.co_qualname)


def changed_copy(
    function: Any, change: Callable[[ast.FunctionDef], object], helpers: Mapping[str, Any]
) -> FunctionType:
    """The copy shares the function's globals and closure, and also sees `helpers`."""
    if not isinstance(function, FunctionType):
        raise Refusal("forward is not a plain function")
    definition = _definition(code := function.__code__)
    if not {"locals", "vars", "eval", "exec", "dir"}.isdisjoint(code.co_names):
        raise Refusal(f"{code.co_name} may look at its own variables")
    try:
        is_running = _fingerprint(_compiled(definition, function, [])) == _fingerprint(code)
    except SyntaxError:
        is_running = False
    if not is_running:
        raise Refusal(f"the source of {code.co_name} is not the code that runs")
    change(definition)
    new = _compiled(definition, function, list(helpers))
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells |= {name: CellType(helper) for name, helper in helpers.items()}
    closure = tuple(cells[name] for name in new.co_freevars)
    copy = FunctionType(new, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
