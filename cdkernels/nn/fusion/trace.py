"""Reads a module's forward into a `Program`, without running any of it.

Only what cannot change the module, the grad mode or the path taken is admitted: local assignments,
arithmetic, calls of children, of the module's own methods and of tensor functions, and `if` on plain
attributes. Each `if` becomes a guard. Every other step will run as it did, in the same order.
"""

import ast
import inspect
import operator
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cdkernels.nn.fusion.program import Child, Constant, Kind, Program, Step, Value
from cdkernels.nn.fusion.runtime import is_norm_class, is_sequence_class
from cdkernels.nn.fusion.source import Refusal, definition_of

PLAIN_TYPES = (type(None), bool, int, float, str, tuple)
DEEPEST_CALL = 16

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
}
_COMPARISONS: dict[type, tuple[str, Callable[[Any, Any], Any]]] = {
    ast.Is: ("is", operator.is_),
    ast.IsNot: ("is not", operator.is_not),
    ast.Eq: ("==", operator.eq),
    ast.NotEq: ("!=", operator.ne),
    ast.Lt: ("<", operator.lt),
    ast.LtE: ("<=", operator.le),
    ast.Gt: (">", operator.gt),
    ast.GtE: (">=", operator.ge),
}
_RELUS = (functional.relu, torch.relu, torch.relu_)
_METHOD_KINDS: dict[tuple[str, int], Kind] = {
    ("relu", 0): "relu",
    ("relu_", 0): "relu",
    ("add", 1): "add",
    ("add_", 1): "iadd",
}
_MISSING = object()


def _refuse(node: ast.AST, why: str = "is beyond what can be proved safe") -> Refusal:
    return Refusal(f"`{ast.unparse(node).splitlines()[0]}` {why}")


def _is_tensor_function(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if any(function is builtin for builtin in (float, int, len)):
        return True
    if function is getattr(torch, name, None):
        return hasattr(Tensor, name) or name in ("cat", "concat", "stack")
    return any(function is offered for offered in vars(functional).values())


def _ends_in_norm(module: nn.Module) -> bool:
    """Whether this is a sequence, such as a shortcut, whose last norm its caller could fuse."""
    if not is_sequence_class(type(module)):
        return False
    layers = [layer for layer in module if type(layer) is not nn.Identity]  # type: ignore[attr-defined]
    return bool(layers) and (is_norm_class(type(layers[-1])) or _ends_in_norm(layers[-1]))


class _Return(Exception):
    def __init__(self, value: Value) -> None:
        self.value = value


class Tracer:
    """Traces forward in one mode. `names` gathers the objects that the generated code refers to."""

    def __init__(self, module: nn.Module, base: type, training: bool, names: dict[str, Any]):
        self._module, self._class, self._training, self._names = module, base, training, names
        self._frames: list[tuple[Any, dict[str, Value]]] = []
        self.program = Program()

    def trace(self, parameters: Sequence[str]) -> Program:
        arguments = [Step(name, name, [], "argument") for name in parameters]
        result = self._inline("forward", arguments, {})
        self._step(result.text, [result])
        return self.program

    def _named(self, value: Any) -> Constant:
        known = (name for name, other in self._names.items() if other is value)
        name = next(known, f"_global{len(self._names)}")
        self._names[name] = value
        return Constant(name, value)

    def _step(self, code: str, inputs: Sequence[Value], kind: Kind = "other", **more: Any) -> Step:
        if any(isinstance(value, Child) for value in inputs):
            raise Refusal(f"`{code}` hands a module on")
        used = [value for value in inputs if isinstance(value, Step)]
        step = Step(f"_v{len(self.program.steps)}", code, used, kind, **more)
        self.program.steps.append(step)
        return step

    def _inline(self, name: str, arguments: Sequence[Value], keywords: dict[str, Value]) -> Value:
        function = inspect.getattr_static(self._class, name)
        if not isinstance(function, FunctionType) or len(self._frames) == DEEPEST_CALL:
            raise Refusal(f"{name} is not a plain method")
        definition = definition_of(function.__code__)
        self.program.guard(f"_base.{name} is {self._named(function).text}")
        if self._frames:
            self.program.guard(f"{name!r} not in self.__dict__")
        try:
            signature = inspect.signature(function, follow_wrapped=False)
            bound = signature.bind(Child("self", self._module), *arguments, **keywords)
        except TypeError as error:
            raise Refusal(f"{name} is called with the wrong arguments") from error
        variables = dict(bound.arguments)
        for parameter in signature.parameters.values():
            if parameter.name not in variables:
                variables[parameter.name] = self._named(parameter.default)

        self._frames.append((function, variables))
        try:
            self._run(definition.body)
        except _Return as returned:
            return returned.value
        finally:
            self._frames.pop()
        return Constant("None", None)

    def _run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets, value):
                    result = self._evaluate(value)
                    for target in targets:
                        self._assign(target, result)
                case ast.AnnAssign(target, _, value) if value is not None:
                    self._assign(target, self._evaluate(value))
                case ast.AugAssign(ast.Name() as target, op, value) if type(op) in _OPERATORS:
                    self._assign(
                        target, self._arithmetic(f"i{_OPERATORS[type(op)]}", target, value)
                    )
                case ast.If(test, body, otherwise):
                    self._run(body if self._decide(test) else otherwise)
                case ast.Return(value):
                    raise _Return(self._evaluate(value or ast.Constant(None)))
                case ast.Expr(value):
                    self._evaluate(value)
                case ast.Pass():
                    pass
                case _:
                    raise _refuse(statement)

    def _assign(self, target: ast.expr, value: Value) -> None:
        function, variables = self._frames[-1]
        code = function.__code__
        match target:
            case ast.Name(name) if name in (*code.co_varnames, *code.co_cellvars):
                variables[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                unpacked = self._step(f"_runtime.unpacked({value.text}, {len(parts)})", [value])
                for index, part in enumerate(parts):
                    self._assign(part, self._step(f"{unpacked.text}[{index}]", [unpacked]))
            case _:
                raise _refuse(target, "is assigned to, and is no local variable")

    def _decide(self, test: ast.expr) -> bool:
        match test:
            case ast.BoolOp(op, values):
                return (all if isinstance(op, ast.And) else any)(map(self._decide, values))
            case ast.UnaryOp(ast.Not(), operand):
                return not self._decide(operand)
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                symbol, compare = _COMPARISONS[type(op)]
                first, second = (self._settled(side, "is" in symbol) for side in (left, right))
                try:
                    outcome = compare(first.value, second.value)
                except TypeError as error:
                    raise _refuse(test, "fails") from error
                if isinstance(left, ast.Constant) and isinstance(right, ast.Constant):
                    return outcome
                condition = f"{first.text} {symbol} {second.text}"
            case ast.Call(function, [], []) if (
                self._evaluate(function).value is torch.jit.is_scripting
            ):
                return False
            case _:
                settled = self._settled(test, by_identity=False)
                condition, outcome = settled.text, bool(settled.value)
        self.program.guard(f"({condition})" if outcome else f"not ({condition})")
        return outcome

    def _settled(self, node: ast.expr, by_identity: bool) -> Constant | Child:
        """A value that is known on entry, and that no admitted step can change."""
        value = self._evaluate(node)
        if not isinstance(value, Step):
            return value
        if value.kind != "read" or not (by_identity or type(value.value) in PLAIN_TYPES):
            raise _refuse(node, "decides a branch, and is no plain attribute")
        return Constant(value.code, value.value)

    def _evaluate(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(value):
                return Constant(f"({ast.unparse(node)})", value)
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return Constant(f"({ast.unparse(node)})", -number)
            case ast.UnaryOp(ast.USub(), operand):
                return self._step(f"-{(negated := self._evaluate(operand)).text}", [negated])
            case ast.Name(name):
                return self._variable(name)
            case ast.Attribute(owner, name):
                return self._attribute(node, self._evaluate(owner), name)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self._arithmetic(_OPERATORS[type(op)], left, right)
            case ast.IfExp(test, body, otherwise):
                return self._evaluate(body if self._decide(test) else otherwise)
            case ast.Tuple(parts) | ast.List(parts):
                items = [self._evaluate(part) for part in parts]
                listed = "".join(f"{item.text}, " for item in items)
                return self._step(f"[{listed}]" if type(node) is ast.List else f"({listed})", items)
            case ast.Slice(lower, upper, stride):
                ends = [self._evaluate(end or ast.Constant(None)) for end in (lower, upper, stride)]
                return self._step(f"slice({', '.join(end.text for end in ends)})", ends)
            case ast.Subscript(container, index):
                return self._item(self._evaluate(container), self._evaluate(index))
            case ast.Call():
                return self._call(node)
        raise _refuse(node)

    def _variable(self, name: str) -> Value:
        function, variables = self._frames[-1]
        if name in variables:
            return variables[name]
        scopes = inspect.getclosurevars(function)
        found = {**scopes.builtins, **scopes.globals, **scopes.nonlocals}.get(name, _MISSING)
        if isinstance(found, ModuleType) or _is_tensor_function(found):
            return self._named(found)
        raise Refusal(f"`{name}` is neither a local variable nor a tensor function")

    def _attribute(self, node: ast.expr, owner: Value, name: str) -> Value:
        code = f"{owner.text}.{name}"
        if isinstance(owner, Step):
            return self._step(code, [owner])
        if isinstance(owner, Constant):
            if not (
                isinstance(owner.value, ModuleType) and owner.value.__name__.startswith("torch")
            ):
                raise _refuse(node, "is not part of torch")
            return self._named(getattr(owner.value, name, None))
        found = inspect.getattr_static(owner.value, name, _MISSING)
        if hasattr(type(found), "__get__"):
            raise _refuse(node, "is a property or a method")
        if found is _MISSING:  # a child, a parameter or a buffer
            try:
                found = nn.Module.__getattr__(owner.value, name)
            except AttributeError as error:
                raise _refuse(node, "is not there") from error
        if isinstance(found, nn.Module):
            return Child(f"_runtime.child_of({owner.text}, {name!r})", found)
        return self._step(code, [], "read", value=self._training if name == "training" else found)

    def _item(self, container: Value, index: Value) -> Value:
        code = f"{container.text}[{index.text}]"
        holds_modules = nn.Sequential | nn.ModuleList | nn.ModuleDict
        if isinstance(index, Constant) and isinstance(container.value, holds_modules):
            try:
                return Child(code, container.value[index.value])
            except LookupError as error:
                raise Refusal(f"`{code}` is not there") from error
        return self._step(code, [container, index])

    def _arithmetic(self, name: str, left: ast.expr, right: ast.expr) -> Step:
        first, second = self._evaluate(left), self._evaluate(right)
        kind: Any = name if name in ("add", "iadd") else "other"
        return self._step(f"_operator.{name}({first.text}, {second.text})", [first, second], kind)

    def _call(self, node: ast.Call) -> Value:
        owner, callee = None, None
        if not isinstance(node.func, ast.Attribute):
            callee = self._evaluate(node.func)
        else:
            owner, name = self._evaluate(node.func.value), node.func.attr
            is_own = owner.value is self._module and name not in vars(self._module)
            if not (isinstance(owner, Step) or (is_own and hasattr(self._class, name))):
                callee = self._attribute(node.func, owner, name)
        if not all(keyword.arg for keyword in node.keywords):
            raise _refuse(node)
        arguments = [self._evaluate(argument) for argument in node.args]
        keywords = {str(keyword.arg): self._evaluate(keyword.value) for keyword in node.keywords}
        inputs = [*arguments, *keywords.values()]
        listed = ", ".join(
            [*(value.text for value in arguments), *(f"{k}={v.text}" for k, v in keywords.items())]
        )

        if callee is None and isinstance(owner, Child):
            return self._inline(name, arguments, keywords)
        if callee is None and isinstance(owner, Step) and hasattr(Tensor, name):
            kind = "other" if keywords else _METHOD_KINDS.get((name, len(arguments)), "other")
            return self._step(f"{owner.text}.{name}({listed})", [owner, *inputs], kind)
        if isinstance(callee, Child) and callee.value is not self._module:
            if len(arguments) == len(inputs) == 1 and isinstance(arguments[0], Step):
                return self._call_child(callee, arguments[0])
            return self._step(f"{callee.text}({listed})", inputs, child=callee)
        if callee is None or not _is_tensor_function(callee.value):
            raise _refuse(node.func, "is neither a child nor a tensor function")
        function = self._named(callee.value)
        if isinstance(callee, Step):  # an attribute such as `self.act = F.relu`
            self.program.guard(f"{callee.code} is {function.text}")
        kind = (
            "add" if function.value is torch.add and not keywords and len(inputs) == 2 else "other"
        )
        if function.value in _RELUS and arguments and isinstance(arguments[0], Step):
            kind = "relu"
        return self._step(f"{function.text}({listed})", inputs, kind)

    def _call_child(self, child: Child, value: Step) -> Step:
        if not _ends_in_norm(child.value):
            return self._step(f"{child.text}({value.text})", [value], "child", child=child)
        layers = list(child.value)  # type: ignore[call-overload]
        self.program.guard(f"_runtime.is_sequence({child.text}, {len(layers)})")
        for index, layer in enumerate(layers):
            value = self._call_child(Child(f"{child.text}[{index}]", layer), value)
        return value
