import pytest

from cdkernels.nn.fusion import layouts, workspace


@pytest.fixture(autouse=True)
def _takes_tiny_maps_for_large(monkeypatch):
    """These tests' maps are tiny, and should take the way of large ones."""
    monkeypatch.setattr(workspace, "SMALLEST_KEPT", 0)
    monkeypatch.setattr(layouts, "SMALL_MAP", 0)


@pytest.fixture(params=[0, 400, 1 << 16], ids=lambda size: f"small up to {size}")
def _any_maps_are_small(request, monkeypatch, _takes_tiny_maps_for_large):
    """None of a test's maps, some, or all."""
    monkeypatch.setattr(layouts, "SMALL_MAP", request.param)


@pytest.fixture
def restored(monkeypatch):
    """The shapes of the maps that were made contiguous again."""
    shapes = []
    monkeypatch.setattr(layouts, "copy_in", lambda x, _: shapes.append(x.shape) or x.contiguous())
    return shapes
