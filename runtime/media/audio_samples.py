"""The range and layout of PCM samples, and their conversion to mono floats."""

from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.errors import CellError
from mmedge.runtime.media.references import InMemoryAudio
from mmedge.runtime.media.signal_decoding import convert_to_array

_MIN_SAMPLE_RATE, _MAX_SAMPLE_RATE = 1000, 768_000
_MAX_CHANNEL_COUNT = 64
_MAX_AMPLITUDE = 16  # Lossy decoders and float recorders exceed full scale, but not by 24 dB.


def parse_samples(samples: Any, sample_rate: Any) -> InMemoryAudio:
    try:
        array, sample_rate = convert_to_array(samples), int(sample_rate)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise CellError(f"it is not (samples, rate): {error}") from None
    check_sample_rate(sample_rate)
    if not array.size:
        raise CellError("it has no samples")
    # Libraries differ in their axis order, so the longer axis is treated as time.
    channels = np.atleast_2d(array.squeeze())
    channels = channels.T if len(channels) > channels.shape[1] else channels
    if channels.ndim > 2 or len(channels) > _MAX_CHANNEL_COUNT:
        raise CellError(
            f"the samples have the shape {list(array.shape)}; expected [samples] or "
            f"[samples, channels], with at most {_MAX_CHANNEL_COUNT} channels"
        )
    _check_dtype(channels)
    with np.errstate(over="ignore", invalid="ignore"):
        mono_samples = mix_to_mono(channels)
    check_amplitude(mono_samples)
    return InMemoryAudio(mono_samples, sample_rate)


def _check_dtype(samples: Array) -> None:
    dtype_name = samples.dtype.name
    if samples.dtype.kind != "f" and dtype_name not in ("uint8", "int16", "int32"):
        raise CellError(
            f"the samples are {dtype_name}; expected floats from -1 to 1, or int16 "
            "from -32768 to 32767"
        )
    if dtype_name == "int32":
        peak = max(int(samples.max()), -int(samples.min()))
        # 16-bit and 24-bit values that were shifted to the range of int32 have a low byte of 0.
        if 0 < peak <= 1 << 15 or (peak <= 1 << 23 and (samples & 0xFF).any()):
            raise CellError(
                f"the int32 samples range from {samples.min()} to {samples.max()}, and int32 is "
                "read as -2147483648 to 2147483647; pass int16 values as int16, or floats from "
                "-1 to 1"
            )


def check_sample_rate(sample_rate: int) -> None:
    if not _MIN_SAMPLE_RATE <= sample_rate <= _MAX_SAMPLE_RATE:
        raise CellError(
            f"its sample rate is {sample_rate:,} Hz; expected {_MIN_SAMPLE_RATE:,} to "
            f"{_MAX_SAMPLE_RATE:,} Hz"
        )


def check_amplitude(samples: Array) -> None:
    """Reject float samples that are not finite, or that are unscaled integer PCM values."""
    low, high = float(samples.min(initial=0)), float(samples.max(initial=0))
    if not np.isfinite(high - low):
        raise CellError("it has samples that are not finite")
    peak = max(-low, high)
    if peak > _MAX_AMPLITUDE or (peak > 1 and (samples == samples.round()).all()):
        raise CellError(
            f"the float samples range from {samples.min():g} to {samples.max():g}; expected "
            "-1 to 1. Divide int16 values by 32768"
        )


def mix_to_mono(channels: Array) -> Array:
    """Average PCM of shape [channels, samples] to float32, in which full scale is 1."""
    total: Array = channels[0].astype(np.float32)
    for channel in channels[1:]:  # `mean` is slow along a short, interleaved axis.
        total += channel
    full_scale = 1 if channels.dtype.kind == "f" else 1 << (8 * channels.itemsize - 1)
    total /= np.float32(full_scale * len(channels))
    return total - 1 if channels.dtype.kind == "u" else total
