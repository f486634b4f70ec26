"""Turns a function's links, `f(e, ...)`, `a + b` and `v += e`, into calls of the helpers in `links`.

Nothing else changes, and nothing is decided here. A link may give a `Pending`, under two rules:

- Only another link reads it as it is, and only where nothing can read it again. Every other read of a
  variable goes through `force`.
- Before any code runs that might see or change what a pending value depends on, `settle` finishes them all.
"""

import ast
from collections import Counter
from typing import Any

PREFIX = "_cdkernels_"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
_READ_THEIR_FRAME = ("super", "globals", "breakpoint")


def _helper(name: str, *arguments: ast.expr, keywords: Any = ()) -> ast.Call:
    return ast.Call(ast.Name(PREFIX + name, ast.Load()), list(arguments), list(keywords))


def _reads(node: ast.AST) -> list[ast.Name]:
    """With the targets of `+=` and its like."""
    targets = [n.target for n in ast.walk(node) if isinstance(n, ast.AugAssign)]
    names = (n for n in ast.walk(node) if isinstance(n, ast.Name))
    return [name for name in names if not isinstance(name.ctx, ast.Store) or name in targets]


def _read_counts(statement: Any) -> Counter[str]:
    """Of a conditional value's two branches, only one runs."""

    def counts(node: ast.AST) -> Counter[str]:
        return Counter(name.id for name in _reads(node))

    total, value = counts(statement), statement.value
    return (
        total - (counts(value.body) & counts(value.orelse))
        if isinstance(value, ast.IfExp)
        else total
    )


def _is_link(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name(name)) if name in _READ_THEIR_FRAME:
            return False
        case ast.Call(ast.Attribute(_, "relu" | "relu_"), [], []) | ast.BinOp(op=ast.Add()):
            return True
        case ast.Call(_, [first, *_]):
            return not isinstance(first, ast.Starred)
    return False


def _is_lookup(node: ast.AST) -> bool:
    """Whether it only finds an object, and so runs none of the user's code."""
    match node:
        case ast.Attribute(value):
            return _is_lookup(value)
        case ast.Subscript(ast.Attribute(ast.Name("self")), ast.Name() | ast.Constant()):
            return True
    return isinstance(node, ast.Name | ast.Constant)


class Rewriter(ast.NodeTransformer):
    """`visit` gives an expression whose value is final, and `_open` one whose value may be pending."""

    def __init__(self, definition: ast.FunctionDef) -> None:
        nodes = [node for statement in definition.body for node in ast.walk(statement)]
        names = [node for node in nodes if isinstance(node, ast.Name)]
        inner = [
            n
            for node in nodes
            if isinstance(node, _SCOPES + _COMPREHENSIONS)
            for n in ast.walk(node)
        ]
        shared = {node.id for node in inner if isinstance(node, ast.Name)}
        shared |= {
            n for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for n in node.names
        }
        # An exception could leave a variable with a value that a link has used up.
        self._may_wait = not any(isinstance(node, ast.Try | ast.TryStar) for node in nodes)
        assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        self._holders = assigned - shared if self._may_wait else set()
        reads = sorted(_reads(definition), key=lambda name: (name.lineno, name.col_offset))
        repeated = [
            n for node in nodes if isinstance(node, ast.For | ast.While) for n in _reads(node)
        ]
        self._last_reads = set({name.id: name for name in reads}.values()) - set(repeated)
        self._spent: set[ast.Name] = set()  # the present statement's reads that a link may use up
        definition.body = self._block(definition.body)

    def _spend(self, statement: ast.stmt, overwritten: str | None) -> None:
        """Notes the variables that the statement reads once and for the last time. None ends them all."""
        counts = _read_counts(statement)
        self._spent = {
            name
            for name in _reads(statement)
            if counts[name.id] == 1 and (overwritten in (name.id, None) or name in self._last_reads)
        }

    def _guarded(self, node: Any) -> Any:
        """For an expression that is evaluated while others may be pending."""
        if isinstance(node, ast.Starred):
            return ast.Starred(self._guarded(node.value), ast.Load())
        if _is_lookup(node) or isinstance(node, ast.Constant):
            return self.visit(node)
        return ast.BoolOp(ast.Or(), [_helper("settle"), self.visit(node)])

    def _test(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.BoolOp(op, values):
                return ast.BoolOp(op, list(map(self._test, values)))
            case ast.UnaryOp(ast.Not(), operand):
                return ast.UnaryOp(ast.Not(), self._test(operand))
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant()]) if _is_lookup(left):
                return self.visit(node)
        return _helper("tested", self._guarded(node))

    def _open(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Name() if node in self._spent:
                return node
            case ast.IfExp(test, body, otherwise):
                new: ast.expr = ast.IfExp(self._test(test), self._open(body), self._open(otherwise))
            case _ if not _is_link(node):
                return self._guarded(node)
            case ast.BinOp(left, _, right):
                new = _helper("add", self._open(left), self._open(right))
            case ast.Call(ast.Attribute(value, name), []):
                new = _helper("call_method", self._open(value), ast.Constant(name))
            case ast.Call(function, [first, *others], keywords):
                named = [ast.keyword(k.arg, self._guarded(k.value)) for k in keywords]
                operands = self._guarded(function), self._open(first), *map(self._guarded, others)
                new = _helper("call", *operands, keywords=named)
        return ast.copy_location(new, node)

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.FunctionDef) and not any(
            isinstance(n, ast.Yield | ast.YieldFrom) for n in ast.walk(node)
        ):
            _Nested(node)
        if isinstance(node, (*_SCOPES, ast.pattern)):
            return node
        if isinstance(node, ast.stmt):
            return self._statement(node)
        if (
            isinstance(node, ast.Name)
            and node.id in self._holders
            and isinstance(node.ctx, ast.Load)
        ):
            return ast.copy_location(_helper("force", node), node)
        if isinstance(node, ast.Attribute) and node.attr == "__class__":
            if isinstance(node.ctx, ast.Load):
                return ast.copy_location(_helper("class_of", self.visit(node.value)), node)
        elif _is_link(node):
            return ast.copy_location(_helper("settled", self._open(node)), node)
        return self.generic_visit(node)

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        visited = map(self.visit, statements)
        return [s for new in visited for s in (new if isinstance(new, list) else [new])]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        settle, self._spent = ast.Expr(_helper("settle")), set()
        new: list[ast.stmt] = [node]
        match node:
            case ast.Assign([ast.Name(name)], value) if name in self._holders:
                self._spend(node, name)
                node.value = self._open(value)
            case ast.AugAssign(ast.Name(name) as target, ast.Add(), value) if name in self._holders:
                self._spend(node, name)
                read: ast.expr = ast.Name(name, ast.Load())
                read = read if target in self._spent else _helper("force", read)
                new = [ast.Assign([target], _helper("add_in_place", read, self._open(value)))]
            case ast.Return(value) if value is not None and self._may_wait:
                self._spend(node, None)
                node.value = self._open(value)
            case ast.If(test, body, otherwise):
                node.test, node.body, node.orelse = (
                    self._test(test),
                    self._block(body),
                    self._block(otherwise),
                )
            case ast.For(ast.Name() | ast.Tuple(), steps, body, otherwise):
                node.iter = _helper("stepped", self._guarded(steps))
                node.body, node.orelse = self._block(body), self._block(otherwise)
            case ast.With() | ast.While() | ast.For():
                # No value may wait while a context is left, or a loop's test runs.
                may_wait, self._may_wait = self._may_wait, False
                self.generic_visit(node)
                node.body.append(settle)
                self._may_wait, new = may_wait, [settle, node]
            case ast.AugAssign(ast.Name(name) as target) if name in self._holders:
                forced = ast.Assign([target], _helper("force", ast.Name(name, ast.Load())))
                self.generic_visit(node)
                new = [settle, forced, node]
            case ast.Global() | ast.Nonlocal() | ast.Expr(ast.Constant()):
                pass
            case _:
                self.generic_visit(node)
                new = [settle, node]
        return [ast.copy_location(statement, node) for statement in new]


class _Nested(Rewriter):
    """Any code may call an inner function, so it leaves nothing pending."""

    def __init__(self, definition: ast.FunctionDef) -> None:
        super().__init__(definition)
        definition.body = [ast.Try(definition.body, [], [], [ast.Expr(_helper("settle"))])]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        self._may_wait = False
        return super()._statement(node)
