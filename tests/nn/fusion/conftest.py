import pytest

from cdkernels.nn.fusion import layouts, workspace


@pytest.fixture(autouse=True)
def _reuses_small_buffers(monkeypatch):
    """These tests' maps are tiny, and should take the way of large ones."""
    monkeypatch.setattr(workspace, "SMALLEST_KEPT", 0)


@pytest.fixture
def restored(monkeypatch):
    """The shapes of the maps that were made contiguous again."""
    shapes = []
    monkeypatch.setattr(layouts, "copy_in", lambda x, _: shapes.append(x.shape) or x.contiguous())
    return shapes
