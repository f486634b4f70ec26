import cdkernels
from cdkernels.compat import agra, ca_jaccard, spcl


def public_objects():
    """Every public function and class, by its full name."""
    own = [
        n
        for n, v in vars(agra).items()
        if n[0] != "_" and getattr(v, "__module__", "") == agra.__name__
    ]
    listed = {
        module: module.__all__ for module in (cdkernels, cdkernels.functional, spcl, ca_jaccard)
    }
    return {
        f"{module.__name__}.{name}": value
        for module, names in (listed | {agra: own}).items()
        for name in sorted(names)
        if callable(value := getattr(module, name))
    }
