import pytest

from cdkernels.nn.fusion import inference


@pytest.fixture(autouse=True)
def _reuses_small_buffers(monkeypatch):
    """These tests' maps are tiny, and should take the way of large ones."""
    monkeypatch.setattr(inference, "SMALLEST_KEPT", 0)
