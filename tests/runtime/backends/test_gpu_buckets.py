"""The shapes that a GPU backend is given. No GPU is needed."""

from mmedge.runtime.backends.bucket_limits import GPU_BUCKET_LIMIT
from mmedge.runtime.backends.cuda.branch_stream import MAX_CACHED_SHAPES
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.pipeline import MAX_BATCH_SIZE
from mmedge.runtime.preprocessing.buckets import round_up_row_count
from mmedge.runtime.tables.row_parsing import iter_parsed_batches
from mmedge.runtime.tables.table_reader import TableReader


def test_no_bucket_exceeds_the_limits_that_its_engine_is_built_for(model, bundle, rows):
    table = [row | {"note": f"{i} " + "dog " * 3 * i} for i, row in enumerate(rows)]
    ((_, batch),) = iter_parsed_batches(TableReader(table), model.spec.columns, len(table))
    entries = read_manifest(bundle).stages
    for branch in model.spec.branches:
        entry = entries[branch.stages[0]]
        buckets = (
            model.pipeline.preprocessors[branch.name]
            .prepare_inputs(batch, GPU_BUCKET_LIMIT)
            .buckets
        )
        assert len(buckets) > 1
        for bucket, port in ((bucket, port) for bucket in buckets for port in entry.inputs):
            for axis, size in zip(port.shape, bucket[port.name].shape, strict=True):
                assert size <= entry.limits.get(axis, axis)


def test_padding_yields_few_shapes_and_adds_under_half():
    row_counts = {round_up_row_count(row_count) for row_count in range(1, 65)}
    assert sorted(row_counts) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
    assert all(n <= round_up_row_count(n) < 1.5 * n for n in range(1, MAX_BATCH_SIZE + 1))
    assert round_up_row_count(MAX_BATCH_SIZE) == MAX_BATCH_SIZE
    widths = {GPU_BUCKET_LIMIT.get_padded_length(length, 500) for length in range(1, 501)}
    assert sorted(widths) == [*range(16, 129, 16), 160, 192, 224, 256, 320, 384, 448, 500]
    max_row_counts = [GPU_BUCKET_LIMIT.get_max_rows(width) for width in sorted(widths)]
    assert max_row_counts == [64] * 12 + [48, 32, 32, 32]
    # A branch stream clears its whole graph cache when that is full.
    widths = {GPU_BUCKET_LIMIT.get_padded_length(length, 4096) for length in range(1, 4097)}
    assert len(widths) * len(row_counts) == 336 < MAX_CACHED_SHAPES
