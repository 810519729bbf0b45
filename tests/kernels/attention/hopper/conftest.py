import pytest

from tests.support.simulator import history


@pytest.fixture(autouse=True)
def _no_tolerated_hazards():
    """The simulator lets some hazards pass for the sake of Triton's own code. These kernels
    synchronise by hand, so here a missing proxy fence is a fault."""
    history.clear()
    yield
    by_hand = {"attention_hopper_forward", "attention_hopper_backward"}
    assert not {finding for finding in history.findings if finding.kernel in by_hand}
