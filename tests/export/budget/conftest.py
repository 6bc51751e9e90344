import pytest

from mmedge.commands.demo_data import write_parcels
from tests.support.budget_search import use_short_head_refit


@pytest.fixture(scope="module", autouse=True)
def _shorten_head_refit():
    with use_short_head_refit():
        yield


@pytest.fixture(scope="session")
def split_parcels(build_once):
    """400 training rows, and enough validation and test rows (250 each) to estimate a drop."""
    return build_once("budget/parcels.csv", lambda path: write_parcels(path, 900, 0, 250))
