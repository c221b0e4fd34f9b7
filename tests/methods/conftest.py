import pytest


@pytest.fixture(autouse=True)
def without_slow_extras(monkeypatch):
    """The `rwkv` package's garbage collections and a run's plot take most of a tiny run's time."""
    monkeypatch.setattr("gc.collect", lambda: 0)
    monkeypatch.setattr("rwkv_peft.training.ending.draw", lambda *arguments: None)
