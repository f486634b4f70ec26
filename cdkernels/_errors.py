import difflib
import re
from collections.abc import Iterable


class InputError(ValueError):
    """A fault in the user's files or settings. The command line reports it in one line.

    A message names settings in backticks, as Python spells them; the command line shows flags.

    Example:
        >>> import cdkernels
        >>> cdkernels.InputError("`batch_size`: expected at least 2, got 1").setting
        'batch_size'
    """

    @property
    def setting(self) -> str | None:
        """The first setting that the message names."""
        found = re.search(r"`(\w+)`", str(self))
        return found[1] if found else None


class NotFiniteError(InputError):
    """A network's output holds NaN or infinity. In training that means it has diverged."""


def suggestion(wrong: str, known: Iterable[str], form: str = "{}") -> str:
    """The end of a message that offers the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(wrong.lower(), list(known), n=1)
    return f"; did you mean {form.format(nearest[0])}?" if nearest else ""
