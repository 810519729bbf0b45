import pytest


@pytest.fixture
def triton_ran(launches):
    """Stricter than the general fixture: the RoPE kernel alone proves nothing here."""
    yield
    assert any(launch.name.startswith("attention_") for launch in launches)
