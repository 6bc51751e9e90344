"""What all vision transformer families share: resizing, pixel statistics and pooling."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.preprocessing.image import ImageRecipe
from mmedge.train.encoders.families.base import EncoderFamily, PreprocessingOptions
from mmedge.train.encoders.repository import CONFIG_FILE, ModelRepository


class ImageFamily(EncoderFamily):
    kinds = ("image", "video")
    config_files = (CONFIG_FILE, "preprocessor_config.json", "processor_config.json")
    pooled_vector_count = 2

    @abstractmethod
    def select_image_size(
        self, source: str, pretrained_size: int, options: PreprocessingOptions
    ) -> int: ...

    def build_preprocessor(
        self, repository: ModelRepository, model: Any, options: PreprocessingOptions
    ) -> ImageRecipe:
        """Without `options.center_crop`, the whole image is resized."""
        processor, config = repository.load_image_processor_config(), model.config
        has_crop = bool(processor.get("do_center_crop"))
        input_size = processor["crop_size" if has_crop else "size"]
        pretrained_size = input_size.get("height") or input_size["shortest_edge"]
        if not hasattr(config, "patch_size") or hasattr(config, "window_size"):
            raise MmedgeError(f"{repository.source!r} is not a plain vision transformer.")
        size = self.select_image_size(repository.source, pretrained_size, options)
        size = max(1, size // config.patch_size) * config.patch_size
        pretrained_edge = processor["size"].get("shortest_edge") or processor["size"]["height"]
        shortest_edge = max(size, pretrained_edge * size // pretrained_size)
        return ImageRecipe(
            column=options.columns[0],
            size=size,
            patch=config.patch_size,
            resample=int(processor["resample"]),
            shortest_edge=shortest_edge if options.center_crop and has_crop else None,
        )

    def extract_features(self, hidden: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Concatenate the class token and the mean of the patch tokens."""
        return torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], 1)


def load_pixel_statistics(repository: ModelRepository) -> tuple[Tensor, Tensor]:
    """Return the mean and standard deviation per channel, on the scale of uint8 pixels."""
    processor = repository.load_image_processor_config()
    scale = processor["rescale_factor"] if processor.get("do_rescale", True) else 1.0
    if not processor.get("do_normalize", True):
        return torch.zeros(3), torch.ones(3) / scale
    mean, std = (torch.tensor(processor[key]) / scale for key in ("image_mean", "image_std"))
    return mean, std
