import pytest


@pytest.fixture
def triton_ran(launches):
    """Fail a test that passed on the PyTorch path."""
    yield
    assert any(launch.name.startswith("attention_") for launch in launches)
