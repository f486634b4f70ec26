"""Takes idle work out of Triton's interpreter. The kernels run as they would without this."""

import dataclasses

from triton.language import core
from triton.runtime import interpreter


def install():
    _patch_the_language_once()
    _skip_unread_overflow_checks()
    _describe_each_type_once()


def _describe_each_type_once():
    """Each operation builds its types and shapes anew, although they never change."""
    numpy_dtypes, block_types, tensors = {}, {}, {}
    find_dtype, init_block_type, init_tensor = (
        interpreter._get_np_dtype,
        core.block_type.__init__,
        core.tensor.__init__,
    )

    def numpy_dtype(kind):
        if kind.name not in numpy_dtypes:
            numpy_dtypes[kind.name] = find_dtype(kind)
        return numpy_dtypes[kind.name]

    def block_type(self, element_ty, shape):
        key = element_ty.name, *(getattr(side, "value", side) for side in shape)
        if key not in block_types:
            init_block_type(self, element_ty, shape)
            block_types[key] = dict(vars(self))
        vars(self).update(block_types[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    interpreter._get_np_dtype = numpy_dtype
    core.block_type.__init__, core.tensor.__init__ = block_type, tensor


def _skip_unread_overflow_checks():
    """Each integer operation is repeated in 64 bits, for an assertion that only `debug` makes."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once():
    """The interpreter patches `triton.language` on every call of a device function, which is nearly
    half of its time. What it patches depends on the function's module alone and holds until the
    launch ends, so once per module and launch is enough."""
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_language_once(function):
        if function.__module__ in patched_modules:
            return None  # only a launch's own call, which is the first, uses the result
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*arguments, **keywords):
        patched_modules.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang = patch_language_once
    interpreter.GridExecutor.__call__ = launch_afresh
