"""Encoding media files in memory, and preprocessing single cells."""

import io

import av
import numpy as np

from mmedge.runtime.preprocessing.buckets import SINGLE_BUCKET
from mmedge.runtime.tables.row_batch import RowBatch


def prepare_cells(recipe, *cells):
    preprocessor = recipe.load_preprocessor(None)
    return preprocessor.prepare_inputs(RowBatch(len(cells), {recipe.column: cells}), SINGLE_BUCKET)


def encode_image(image, file_format="PNG", **options):
    image.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def encode_with_ffmpeg(samples, rate, container_format, codec, layout="mono", **container_options):
    """Every channel of `layout` has the mono `samples`."""
    channels = np.tile(samples.astype(np.float32), (av.AudioLayout(layout).nb_channels, 1))
    frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
    frame.sample_rate, frame.pts = rate, 0
    file = io.BytesIO()
    with av.open(file, "w", container_format, container_options=container_options) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
