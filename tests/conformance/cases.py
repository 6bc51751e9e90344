"""The models that the conformance tests run on. A new method, view or task is one more entry."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.conformance.checks import CheckData, clear_random_cells
from tests.support.birds import generate_birds
from tests.support.glami import read_shop
from tests.support.listings import generate_listings


@dataclass(frozen=True)
class ModelCase:
    checkpoint_fixture: str
    bundle_fixture: str
    load_data: Callable[[Callable], CheckData]  # Takes `request.getfixturevalue`.
    stage_count: int


def load_parcels(get_fixture):
    return CheckData(clear_random_cells(get_fixture("rows")), min_match_rate=0.995)


def load_shop(get_fixture):
    table = get_fixture("shop_test")
    return CheckData(clear_random_cells(read_shop(table)), media_root=table.parent)


def load_birds(get_fixture):
    return CheckData(clear_random_cells(generate_birds(90, 2)))


def load_listings(get_fixture):
    return CheckData(clear_random_cells(generate_listings(90, 2)))


MODEL_CASES = {
    "magnum": ModelCase("checkpoint", "bundle", load_parcels, stage_count=8),
    "gfun": ModelCase("gfun", "gfun_bundle", load_shop, stage_count=8),
    "confu": ModelCase("confu", "confu_bundle", load_birds, stage_count=13),
    "regression": ModelCase("regression", "regression_bundle", load_listings, stage_count=4),
    "multilabel": ModelCase("multilabel", "multilabel_bundle", load_listings, stage_count=3),
}
