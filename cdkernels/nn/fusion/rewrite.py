"""Replaces norm, [add], [ReLU] in a program by one call, and turns programs into a forward.

Each value within the pattern must have one user, so nothing else can see that it is gone. Identity
layers may stand in between. With an add, the call stands in the add's place, so the norm runs later
than it did: see `_why_it_cannot_wait`.
"""

import functools
import inspect
import linecache
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from cdkernels.nn.fusion import runtime
from cdkernels.nn.fusion.program import Program, Step
from cdkernels.nn.fusion.report import BARE, Outcome, pattern_name
from cdkernels.nn.fusion.source import Refusal
from cdkernels.nn.fusion.trace import Tracer
from cdkernels.ops.conv import supports_layer


def _called(step: Step) -> Any:
    return step.child.value if step.kind == "child" and step.child else None


def _is_norm(step: Step) -> bool:
    return runtime.is_norm_class(type(_called(step)))


def _following(program: Program, step: Step) -> list[Step]:
    """The identities that the value passes through and then its only user, or nothing."""
    users = program.users(step)
    if len(users) != 1:
        return []
    if type(_called(users[0])) is not nn.Identity:
        return users
    rest = _following(program, users[0])
    return users + rest if rest else []


def _up_to_relu(program: Program, step: Step) -> list[Step]:
    chain = _following(program, step)
    if not chain or not (chain[-1].kind == "relu" or type(_called(chain[-1])) is nn.ReLU):
        return []
    return chain if chain[-1].inputs[0] is [step, *chain][-2] else []


def _why_it_cannot_wait(program: Program, norm: Step, chain: list[Step]) -> str | None:
    """Whatever runs between a norm and its add must not reach the norm or its input."""
    first, last = program.steps.index(norm), program.steps.index(chain[-1])
    between = [step for step in program.steps[first + 1 : last] if step not in chain]
    if not between:
        return None
    (source,), module = norm.inputs, _called(norm)
    if not runtime.is_producer_class(type(_called(source))) or len(program.users(source)) > 1:
        return "its input might change before the add"
    parts, buffers = set(module.modules()), set(map(id, module.buffers()))
    is_called = any(step.child and parts & set(step.child.value.modules()) for step in between)
    if is_called or any(id(step.value) in buffers for step in program.steps):
        return "its statistics are used before the add"
    return None


def _guard(program: Program, step: Step) -> None:
    if step.child is None:
        return
    if _is_norm(step):
        program.guard(f"_runtime.is_norm({step.child.text})")
    elif runtime.is_producer_class(type(step.child.value)):
        program.guard(f"_runtime.is_producer({step.child.text})")
    else:
        program.guard(f"_runtime.is_exactly({step.child.text}, _nn.{type(_called(step)).__name__})")


def _replace(program: Program, pattern: list[Step], place: Step, new: Step) -> None:
    for step in pattern:
        _guard(program, step)
    program.steps[program.steps.index(place)] = new
    program.steps[:] = [step for step in program.steps if step not in pattern]
    for step in program.steps:
        step.inputs = [new if used is pattern[-1] else used for used in step.inputs]


def _fuse_without_add(program: Program, norm: Step, to_relu: list[Step]) -> None:
    assert norm.child is not None
    pattern, (source,) = [norm, *to_relu], norm.inputs
    code = f"_runtime.normalize({norm.child.text}, {source.text}, {bool(to_relu)})"
    _replace(program, pattern, norm, Step(pattern[-1].text, code, [source], child=norm.child))


def _fuse_with_add(program: Program, norm: Step, to_add: list[Step]) -> bool:
    """Returns whether a ReLU was taken in too."""
    assert norm.child is not None
    add, (source,) = to_add[-1], norm.inputs
    is_first = add.inputs[0] is [norm, *to_add][-2]
    residual, to_relu = add.inputs[is_first], _up_to_relu(program, add)
    if program.steps.index(add) - program.steps.index(norm) > len(to_add):
        _guard(program, source)
    form = add.kind if is_first else "radd"
    arguments = f"{norm.child.text}, {source.text}, {residual.text}, {form!r}, {bool(to_relu)}"
    pattern = [norm, *to_add, *to_relu]
    code = f"_runtime.normalize_and_add({arguments})"
    _replace(
        program, pattern, add, Step(pattern[-1].text, code, [source, residual], child=norm.child)
    )
    return bool(to_relu)


def _producer(step: Step) -> Step:
    return _producer(step.inputs[0]) if type(_called(step)) is nn.Identity else step


def _rewrite(program: Program) -> Outcome:
    outcome = Outcome()
    for add in [s for s in program.steps if s.kind in ("add", "iadd") and len(s.inputs) == 2]:
        # In `shortcut += norm(x)` the sum lands in the shortcut, which others may hold.
        for side in (0,) if add.kind == "iadd" else (0, 1):
            norm, other = _producer(add.inputs[side]), _producer(add.inputs[1 - side])
            to_add = _following(program, norm) if _is_norm(norm) else []
            if not to_add:
                continue
            if reason := _why_it_cannot_wait(program, norm, to_add):
                outcome.skipped[_called(norm)] = reason
                continue
            has_relu = _fuse_with_add(program, norm, to_add)
            outcome.fused[_called(norm)] = pattern_name(add=True, relu=has_relu)
            # A shortcut's norm gains little time, but ends a chain of replays under `save_memory`.
            if _is_norm(other) and not _up_to_relu(program, other):
                _fuse_without_add(program, other, [])
                outcome.fused[_called(other)] = pattern_name()
            break
    for norm in list(filter(_is_norm, program.steps)):
        if to_relu := _up_to_relu(program, norm):
            _fuse_without_add(program, norm, to_relu)
            outcome.fused[_called(norm)] = pattern_name(relu=True)
        else:
            is_shared = len(program.users(norm)) > 1
            outcome.skipped.setdefault(
                _called(norm), "its output is used twice" if is_shared else BARE
            )
    for step in program.steps:
        if step.child and type(conv := _called(step)) is nn.Conv2d and supports_layer(conv):
            step.code = f"_runtime.call({step.child.text}, {step.inputs[0].text})"
    return outcome


class _Source(NamedTuple):
    text: str
    names: tuple[tuple[str, int], ...]  # what the text refers to, by identity


_forwards: dict[_Source, Callable[..., Any]] = {}


def _compiled(text: str, names: dict[str, Any], original: Any) -> Callable[..., Any]:
    key = _Source(text, tuple((name, id(value)) for name, value in names.items()))
    if key not in _forwards:
        file = f"<fused {original.__qualname__} {len(_forwards)}>"
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file  # tracebacks
        exec(compile(text, file, "exec"), names := dict(names))
        forward = _forwards[key] = names["forward"]
        forward.__defaults__ = original.__defaults__
        functools.update_wrapper(forward, original, ("__doc__", "__annotations__"), ())
        del forward.__wrapped__
    return _forwards[key]


def _parameters(forward: Any) -> list[str]:
    if not inspect.isfunction(forward):
        raise Refusal("forward is not a plain method")
    _, *parameters = inspect.signature(forward, follow_wrapped=False).parameters.values()
    for parameter in parameters:
        is_reserved = parameter.name.startswith("_") or parameter.name in ("self", "slice")
        if is_reserved or parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
            raise Refusal(f"forward takes `{parameter}`, which is no plain argument")
    return [parameter.name for parameter in parameters]


def rewritten(module: nn.Module, base: Any) -> Outcome:
    """A forward for both modes, and what it fuses in the present one."""
    names = {"_base": base, "_nn": nn, "_operator": operator, "_runtime": runtime}
    parameters, branches, outcomes = _parameters(base.forward), [], {}
    for training in (True, False):
        try:
            program = Tracer(module, base, training, names).trace(parameters)
        except Refusal as refusal:
            outcomes[training] = Outcome(reason=str(refusal))
            continue
        outcomes[training] = outcome = _rewrite(program)
        if not outcome.fused:
            continue
        condition = " and ".join(program.guards)
        body = "".join(f"        {line}\n" for line in program.statements())
        if (branch := f"    if {condition}:\n{body}") not in branches:
            branches.append(branch)
        if training == module.training and not eval(condition, names | {"self": module}):
            outcomes[training] = outcome.suspended()

    outcome = outcomes[module.training]
    if branches:
        listed = ", ".join(["self", *parameters])
        text = f"def forward({listed}):\n{''.join(branches)}    return _base.forward({listed})\n"
        outcome.forward = _compiled(text, names, base.forward)
    return outcome
