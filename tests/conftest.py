"""The tables, checkpoints and bundles that all tests share.

PyTorch and transformers are imported only by the fixtures that need them: xdist's controller also
loads this file.
"""

import csv
import gc
import os
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner
from filelock import FileLock

import mmedge
from mmedge.commands.demo_data import write_parcels
from mmedge.commands.main import main
from mmedge.kernels.driver import CudaError, Gpu
from tests.support.birds import write_birds
from tests.support.glami import CLASS_WORDS, write_shop, write_word_vectors
from tests.support.listings import TITLE_COLUMNS, write_listings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
gc.set_threshold(50_000, 20, 100)  # The default costs a quarter of the time of PyTorch's import.
pytest.register_assert_rewrite("tests.conformance.checks")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            Gpu(0)
        except CudaError as error:
            pytest.exit(f"these tests need a GPU, and {error}", returncode=1)


@pytest.fixture(scope="session", autouse=True)
def _isolate_engine_cache(tmp_path_factory):
    os.environ["MMEDGE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _speed_up_tracing():
    from tests.support.decomposition_cache import cache_decompositions

    gc.freeze()  # A full collection would otherwise traverse the modules imported so far.
    with cache_decompositions():
        yield


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Returns a path that xdist workers share. The first worker to request it builds it."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent

    def get_or_build(name, build):
        path = base_directory / "shared" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            return path if path.exists() else build(path)

    return get_or_build


@pytest.fixture(scope="session")
def encoder(build_once):
    """Returns the directory of a tiny encoder, given its family."""
    from tests.support.tiny_encoders import save_encoder

    return lambda family: build_once(f"encoders/{family}", partial(save_encoder, family))


@pytest.fixture(scope="session")
def public_data():
    directory = Path(os.environ.get("MMEDGE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("the public data sets are absent; set MMEDGE_DATA to their directory")
    return directory


@pytest.fixture(scope="session")
def cli():
    def run_command(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run_command


@pytest.fixture(scope="session")
def parcels(build_once):
    return build_once("parcels/parcels.csv", lambda path: write_parcels(path, 400, 0))


@pytest.fixture
def rows(parcels):
    """The parcels table as dicts, with absolute image paths."""
    with parcels.open(newline="") as file:
        return [row | {"photo": str(parcels.parent / row["photo"])} for row in csv.DictReader(file)]


@pytest.fixture(scope="session")
def checkpoint(build_once, parcels, encoder):
    """MAGNUM on text, images and tabular columns."""
    train = partial(
        mmedge.train_model,
        parcels,
        label="route",
        text_encoder=encoder("bert"),
        image_encoder=encoder("dinov2"),
        epochs=16,
        learning_rate=0.002,
        device="cpu",
    )
    return build_once("parcels/parcels.ckpt", train)


@pytest.fixture(scope="session")
def bundle(build_once, checkpoint):
    return build_once(
        "parcels/parcels.bundle", partial(mmedge.export_bundle, checkpoint, device="cpu")
    )


@pytest.fixture(scope="session")
def model(bundle):
    return mmedge.load(bundle, device="cpu")


@pytest.fixture(scope="session")
def shop(build_once):
    return build_once(
        "shop/GLAMI-1M-train.csv", lambda path: write_shop(path, 1500, 0, ("cz", "gr"))
    )


@pytest.fixture(scope="session")
def shop_test(build_once):
    """Includes a language, hu, that the training table lacks."""
    return build_once("shop/GLAMI-1M-test.csv", lambda path: write_shop(path, 300, 1))


@pytest.fixture(scope="session")
def train_shop(shop, encoder):
    def train(output, table=shop, **options):
        defaults = {
            "model": "gfun",
            "label": "category",
            "language": "geo",
            "image_path": "images/{image_id}.jpg",
            "media_root": shop.parent,
            "text_encoder": encoder("bert"),
            "image_encoder": encoder("dinov2"),
            "epochs": 4,
        }
        return mmedge.train_model(table, output, device="cpu", **defaults | options)

    return train


@pytest.fixture(scope="session")
def gfun(build_once, train_shop):
    """An MM-gFun checkpoint with all five views."""
    vector_files = {
        language: build_once(f"shop/{language}.vec", partial(write_word_vectors, language=language))
        for language in CLASS_WORDS
    }
    return build_once("shop/shop.ckpt", partial(train_shop, word_vectors=vector_files))


@pytest.fixture(scope="session")
def gfun_bundle(build_once, gfun):
    return build_once("shop/shop.bundle", partial(mmedge.export_bundle, gfun, device="cpu"))


@pytest.fixture(scope="session")
def birds(build_once):
    return build_once("birds/birds.parquet", lambda path: write_birds(path, 900, 0))


@pytest.fixture(scope="session")
def confu(build_once, birds, encoder):
    """A ConFu checkpoint on images, audio and text, with a classifier."""
    train = partial(
        mmedge.train_model,
        birds,
        model="confu",
        label="kind",
        split="part",
        image="photo",
        audio="call",
        text="name",
        text_encoder=encoder("bert"),
        image_encoder=encoder("dinov2"),
        epochs=1,  # ConFu repeats a small table, so this is 70 steps.
        batch_size=32,
        device="cpu",
    )
    return build_once("birds/birds.ckpt", train)


@pytest.fixture(scope="session")
def confu_bundle(build_once, confu):
    export = partial(mmedge.export_bundle, confu, device="cpu", verify_rows=200)
    return build_once("birds/birds.bundle", export)


@pytest.fixture(scope="session")
def listings(build_once):
    return build_once("listings/listings.csv", lambda path: write_listings(path, 500, 0))


@pytest.fixture(scope="session")
def train_listings(build_once, listings):
    """Returns the checkpoint of a method for a label: `price` or `tags`."""

    def get_checkpoint(method, label):
        ignore = [name for name in ("price", "tags") if name != label]
        options = {
            "magnum": {"ignore": ignore + TITLE_COLUMNS, "epochs": 20 if label == "price" else 10},
            "gfun": {
                "ignore": ignore,
                "language": "lang",
                "view": ["tfidf", "word-class"],
                "epochs": 2,
            },
        }[method]
        train = partial(mmedge.train_model, listings, model=method, label=label, device="cpu")
        return build_once(f"listings/{method}-{label}.ckpt", partial(train, **options))

    return get_checkpoint


@pytest.fixture(scope="session")
def regression(train_listings):
    return train_listings("magnum", "price")


@pytest.fixture(scope="session")
def regression_bundle(build_once, regression):
    export = partial(mmedge.export_bundle, regression, device="cpu", verify_rows=100)
    return build_once("listings/regression.bundle", export)


@pytest.fixture(scope="session")
def multilabel(train_listings):
    return train_listings("gfun", "tags")


@pytest.fixture(scope="session")
def multilabel_bundle(build_once, multilabel):
    export = partial(mmedge.export_bundle, multilabel, device="cpu", verify_rows=100)
    return build_once("listings/multilabel.bundle", export)
