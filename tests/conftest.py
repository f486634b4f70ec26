import gc
import os

# Idle OpenMP threads of one test process would otherwise spin on the other's core.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

import pytest
import torch

# Triton reads this when it is first imported.
if os.environ.get("CDKERNELS_TEST_SHADOW"):
    from support.gpu import recording_driver

    recording_driver.shadow(recording_driver.install())
elif not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    from support.gpu import quick_interpreter

    quick_interpreter.install()
# Layers are compared in true float32. A trainer sets this itself, so that a run in this process and
# one in a subprocess are alike.
torch.backends.cudnn.allow_tf32 = False
# Imports, tracing and Triton's interpreter make millions of objects, and few of them are garbage.
gc.set_threshold(100_000)

from support import TARGETS  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Triton's interpreter is slow, so of numbered golden cases the quick suite gives it the first."""
    for item in items:
        values = item.callspec.params if hasattr(item, "callspec") else {}
        is_interpreted = any(getattr(value, "interpreted", False) for value in values.values())
        numbers = [values.get(name) for name in ("number", "index", "case")]
        if is_interpreted and any(type(number) is int and number > 0 for number in numbers):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """The imported libraries' million objects would otherwise be walked by every full collection."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def image_cache(tmp_path_factory):
    """Keeps decoded images out of the user's own cache, in subprocesses too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CDKERNELS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def undrawn_runs(request, monkeypatch):
    """A tiny run spends most of its time on its pictures, so only tests marked `draws` get them."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("cdkernels.trainers.loop.try_drawing", lambda *_: None)


def _enter(request):
    with request.param.active():
        yield request.param


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    """Runs the test under every back end and instruction set."""
    yield from _enter(request)


@pytest.fixture(params=[t for t in TARGETS if t.is_default], ids=str)
def each_backend(request):
    """Runs the test under every back end, with the best instruction set alone."""
    yield from _enter(request)


@pytest.fixture(params=[t for t in TARGETS if t.is_default and t.backend != "reference"], ids=str)
def fused(request):
    yield from _enter(request)


@pytest.fixture
def poisoned_outputs():
    """Makes torch.empty return NaN, or the largest integer, so an unwritten element shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
