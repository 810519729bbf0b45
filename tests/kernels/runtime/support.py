import pytest

from fusedformer.kernels.runtime.plans.cache import forget_plans


@pytest.fixture(autouse=True)
def fresh_plans():
    forget_plans()
