"""Embeddings in a `.npy` file, whose sidecar file names the model that wrote them."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.record import Record, read_record, write_record
from mmedge.runtime.bundle.spec import Embedding, ModelSpec
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.outputs import get_embedding_column_name, get_model_id, to_embedding_matrix
from mmedge.runtime.retrieval.gallery_checks import (
    BLOCK_SIZE,
    check_model_id,
    create_missing_embedding_error,
    create_unverified_error,
)
from mmedge.runtime.system.atomic_files import atomic_write
from mmedge.runtime.tables.table_writer import BatchWriter


class _Sidecar(Record):
    format_version: int = 1
    model: str
    checksums: dict[str, str]  # By embedding name, in the array's order.


def get_sidecar_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.mmedge.json")


def _sum_rows(vectors: Array) -> bytes:
    """What a checksum hashes: 4 bytes per float32 vector, since SHA-256 is slower than a search."""
    row_sums: Array = vectors.view("<u4").sum(axis=1, dtype="<u4")
    return row_sums.tobytes()


def _compute_checksum(blocks: Iterable[Array]) -> str:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(_sum_rows(block))
    return digest.hexdigest()


@contextmanager
def open_npy_writer(
    path: Path, spec: ModelSpec, embeddings: Sequence[Embedding]
) -> Iterator[BatchWriter]:
    """[rows, width] for one embedding, and [rows, embeddings, width] for several."""
    width, row_count = embeddings[0].width, 0
    row_shape = (len(embeddings), width) if len(embeddings) > 1 else (width,)
    digests = {embedding.name: hashlib.sha256() for embedding in embeddings}
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:

        def write_header() -> None:  # NumPy pads it, so its size is independent of row_count.
            fields = {"descr": "<f4", "fortran_order": False, "shape": (row_count, *row_shape)}
            np.lib.format.write_array_header_1_0(file, fields)

        def write_batch(batch: pa.RecordBatch) -> None:
            nonlocal row_count
            row_count += len(batch)
            matrices = [
                to_embedding_matrix(batch[get_embedding_column_name(embedding)], width)
                for embedding in embeddings
            ]
            block = np.stack(matrices, axis=1, dtype="<f4")
            file.write(block.tobytes())
            for index, digest in enumerate(digests.values()):
                digest.update(_sum_rows(block[:, index]))

        write_header()
        yield write_batch
        file.seek(0)
        write_header()
        if spec.shared_embeddings:
            checksums = {name: digest.hexdigest() for name, digest in digests.items()}
            with atomic_write(get_sidecar_path(path)) as sidecar_path:
                write_record(_Sidecar(model=get_model_id(spec), checksums=checksums), sidecar_path)


class ArrayGallery:
    schema = pa.schema([])

    def __init__(
        self, source: Path | Array, spec: ModelSpec, embedding: Embedding, allow_unverified: bool
    ) -> None:
        self._source = source
        array = self._load_array()
        problem = "is an array with no sidecar file"
        if isinstance(source, Path) and (sidecar_path := get_sidecar_path(source)).exists():
            sidecar = read_record(_Sidecar, sidecar_path)
            check_model_id(sidecar.model, spec)
            self._select_embedding(array, embedding, list(sidecar.checksums))
            if _compute_checksum(self.iter_vector_blocks()) == sidecar.checksums[embedding.name]:
                return
            problem = f"has changed since {sidecar_path} was written"
        else:
            all_names = [embedding.name for embedding in spec.embeddings]
            self._select_embedding(
                array, embedding, all_names if array.ndim == 3 else [embedding.name]
            )
        if not allow_unverified:
            raise create_unverified_error(problem)

    def _select_embedding(self, array: Array, embedding: Embedding, names: list[str]) -> None:
        """`names` are the embeddings that the array holds, in its order."""
        if embedding.name not in names:
            raise create_missing_embedding_error(names, embedding)
        row_shape = (len(names), embedding.width) if len(names) > 1 else (embedding.width,)
        if array.shape[1:] != row_shape or array.dtype.kind != "f":
            raise MmedgeError(
                f"The gallery is {array.dtype} {list(array.shape)}. Expected floats from "
                f"`mmedge embed`, of shape [rows, {', '.join(map(str, row_shape))}]."
            )
        self._row_count = len(array)
        self._embedding_index = (names.index(embedding.name),) if len(names) > 1 else ()

    def _load_array(self) -> Array:
        if not isinstance(self._source, Path):
            return self._source
        try:
            return np.load(self._source, mmap_mode="r")  # type: ignore[no-any-return]
        except (OSError, ValueError, EOFError) as error:
            raise MmedgeError(f"Cannot read the gallery {self._source}: {error}") from error

    def iter_vector_blocks(self) -> Iterator[Array]:
        for start in range(0, self._row_count, BLOCK_SIZE):
            # Each block maps the file again, so that resident pages do not accumulate.
            block = self._load_array()[start : start + BLOCK_SIZE, *self._embedding_index]
            yield np.ascontiguousarray(block, np.float32)

    def iter_record_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return iter(())
