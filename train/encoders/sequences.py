"""Encoders of vectors, and of frames from audio or a time series. Padding changes no output."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmedge.train.encoders.prompted import build_token_mask

_WINDOW_COUNT = 8
_MAX_TRIM_FRACTION = 0.35  # Of a clip's length, from each end.
_MAX_MASK_FRACTION = 0.15  # Of a clip's frames, and of its frequency bands.


def halve_lengths(lengths: Tensor) -> Tensor:
    """Return the lengths after a convolution of stride 2.

    This truncating division exports as an integer Div. `//` exports as Equal on booleans, which
    TensorRT does not document, and `torch.div` through floats, which FP16 would round.
    """
    output_lengths: Tensor = torch.ops.prims.div(lengths + 1, 2)
    return output_lengths


def zero_padding(x: Tensor, lengths: Tensor) -> Tensor:
    """Zero x [B, T, C] past each row's length, so that it equals a convolution's zero padding."""
    return torch.where(build_token_mask(x, lengths, 0)[..., None], x, 0.0)


def compute_masked_mean(x: Tensor, lengths: Tensor) -> Tensor:
    return zero_padding(x, lengths).sum(1) / lengths[:, None].float()


def convolve_frames(convolution: nn.Module, x: Tensor) -> Tensor:
    y: Tensor = convolution(x.transpose(1, 2)).transpose(1, 2)
    return y


class VectorEncoder(nn.Module):
    output_dim, node_count = 256, 1

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(feature_count, self.output_dim), nn.GELU())

    def forward(self, values: Tensor) -> Tensor:
        hidden: Tensor = self.layers(values)
        return hidden[:, None]


class SequenceEncoder(nn.Module):
    """Five convolutions. Its nodes are the means over 8 equal windows, and the global maximum."""

    output_dim, node_count = 128, _WINDOW_COUNT + 1

    def __init__(self, feature_count: int, is_audio: bool) -> None:
        super().__init__()
        width, self.is_audio = self.output_dim, is_audio
        self.strides = (1, 2, 1, 2, 1)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(width if i else feature_count, width, 5, stride, padding=2)
            for i, stride in enumerate(self.strides)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in self.strides)
        # The nodes' position embeddings. The attribute name is a state_dict key.
        self.places = nn.Parameter(torch.randn(self.node_count, width) * 0.1)

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        x = frames
        if self.training and self.is_audio:
            x, lengths = _trim_randomly(_augment_spectrogram(x, lengths), lengths)
        for i, stride in enumerate(self.strides):
            y = convolve_frames(self.convolutions[i], zero_padding(x, lengths))
            y = F.gelu(self.norms[i](y))
            x = x + y if i and stride == 1 else y
            lengths = halve_lengths(lengths) if stride == 2 else lengths
        with torch.autocast(x.device.type, enabled=False):
            x = zero_padding(x.float(), lengths)
            steps = torch.arange(x.shape[1], dtype=x.dtype, device=x.device)
            size = lengths[:, None, None].float() / _WINDOW_COUNT
            starts = size * torch.arange(_WINDOW_COUNT, dtype=x.dtype, device=x.device)[:, None]
            # [B, windows, T]: the fraction of each time step that lies in each window.
            overlap = F.relu(torch.minimum(starts + size, steps + 1) - torch.maximum(starts, steps))
            maximum = F.relu(x).amax(1, keepdim=True)
            return torch.cat([overlap / size @ x, maximum], 1).add(self.places)


def _trim_randomly(frames: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Simulate recordings that start late or end early."""
    fractions = torch.rand(2, len(frames), device=frames.device) ** 3 * _MAX_TRIM_FRACTION
    start_trim, end_trim = (fractions * lengths).long()
    steps = torch.arange(frames.shape[1], device=frames.device) + start_trim[:, None]
    steps = steps.clamp_max(frames.shape[1] - 1)[..., None].expand_as(frames)
    return frames.gather(1, steps), lengths - start_trim - end_trim


def _augment_spectrogram(frames: Tensor, lengths: Tensor) -> Tensor:
    """Apply a random gain, one time mask and one frequency mask, as in SpecAugment."""
    row_count, step_count, band_count = frames.shape

    def sample_mask(size: int, extent: Tensor | int) -> Tensor:
        start, fraction = torch.rand(2, row_count, 1, device=frames.device)
        offset = torch.arange(size, device=frames.device) - start * extent
        return torch.logical_and(offset >= 0, offset < fraction * _MAX_MASK_FRACTION * extent)

    time_mask = sample_mask(step_count, lengths[:, None])[..., None]
    frequency_mask = sample_mask(band_count, band_count)[:, None]
    mean = frames.sum((1, 2), keepdim=True) / (band_count * lengths[:, None, None])
    gain = 0.1 * torch.randn(row_count, 1, 1, device=frames.device)
    return torch.where(time_mask | frequency_mask, mean, frames).add(gain)
