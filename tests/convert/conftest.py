import pytest


@pytest.fixture
def on_reference(monkeypatch):
    monkeypatch.setenv("RECAFFE_DEVICE", "reference")
