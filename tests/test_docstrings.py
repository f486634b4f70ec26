"""Every public function and class explains itself, with an example that runs as it stands."""

import doctest
import inspect
import re

import pytest
from support.public_names import public_objects

OBJECTS = {value: name for name, value in reversed(public_objects().items())}


@pytest.mark.parametrize("value", OBJECTS, ids=OBJECTS.values())
def test_the_example_runs(value, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    example = doctest.DocTestParser().get_doctest(value.__doc__ or "", {}, OBJECTS[value], None, 0)
    failed, attempted = doctest.DocTestRunner().run(example, out=print)
    assert (failed, attempted > 0) == (0, True)


# Users do not construct the first three. The others refer to a name that has the same arguments.
EXPLAINED_ELSEWHERE = r"InputError|Model|Result|jaccard_graph|compat\.agra"


@pytest.mark.parametrize(
    "value",
    [v for v, name in OBJECTS.items() if not re.search(EXPLAINED_ELSEWHERE, name)],
    ids=OBJECTS.get,
)
def test_each_argument_is_explained(value):
    parameters = inspect.signature(value).parameters.values()
    named = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    section = value.__doc__.partition("Args:")[2].partition("Example:")[0]
    assert named - set(re.findall(r"\w+", section)) == set()
