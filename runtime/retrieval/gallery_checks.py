"""What every gallery format checks: scores mean nothing between different models' embeddings."""

from collections.abc import Sequence

from mmedge.runtime.bundle.spec import Embedding, ModelSpec
from mmedge.runtime.errors import MmedgeError, format_value
from mmedge.runtime.outputs import get_model_id

BLOCK_SIZE = 16384  # Rows.


def check_model_id(model_id: object, spec: ModelSpec) -> None:
    if model_id != get_model_id(spec):
        raise MmedgeError(
            f"Another model embedded rows of the gallery: {format_value(model_id)}, and this one "
            f"is {get_model_id(spec)!r}. Embed them again with this one."
        )


def create_unverified_error(problem: str) -> MmedgeError:
    return MmedgeError(
        f"The gallery {problem}, so the model that embedded it is unknown. Embed it again or, if "
        "this model did, pass --allow-unverified-gallery (allow_unverified_gallery=True)."
    )


def create_missing_embedding_error(names: Sequence[str], embedding: Embedding) -> MmedgeError:
    return MmedgeError(
        f"The gallery has {format_value(list(names), 400)}. "
        f"Embed it again with --of {embedding.name}."
    )
