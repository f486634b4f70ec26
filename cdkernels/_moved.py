"""Lets pickled models of released versions find the classes that have moved since."""

import functools
import pkgutil
import sys
from types import ModuleType

# Stored module: (class, its module now)
MOVED = {
    "cdkernels.models.resnet": ("InstanceBatchNorm", "cdkernels.models.trunks.resnet"),
    "cdkernels.trainers.agra.network": ("OneDomain", "cdkernels.models.agra"),
}


def _find(moved: str, module: str, name: str) -> type:
    if name != moved:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"{module}:{name}")


for _stored, _place in MOVED.items():
    sys.modules[_stored] = ModuleType(_stored)
    vars(sys.modules[_stored])["__getattr__"] = functools.partial(_find, *_place)
