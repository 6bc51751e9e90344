"""`EncoderFamily`: all that training and export need to know about a kind of pretrained model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from mmedge.runtime.bundle.spec import Recipe
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.train.encoders.lora import LoRALinear
from mmedge.train.encoders.pretrained import PretrainedEncoder
from mmedge.train.encoders.pruning import PruningConfig, build_pruning_configs
from mmedge.train.encoders.repository import CONFIG_FILE, ModelRepository

# A linear layer whose weights have a lower standard deviation gets a proportionally lower lr.
_LORA_REFERENCE_STD, _FINE_TUNING_REFERENCE_STD = 0.035, 0.01


class UnsupportedEncoderError(MmedgeError):
    def __init__(self, source: str, model_type: str, kind: str) -> None:
        super().__init__(
            f"{source!r} is a {model_type} model, not a transformer encoder of {kind}. "
            "docs/encoders.md lists the supported families."
        )


@dataclass(frozen=True)
class PreprocessingOptions:
    """Each family reads the fields that apply to its modality."""

    columns: list[str]
    output_directory: Path | None = None  # For the tokenizer file.
    max_tokens: int | None = None  # None fits it to `sample`.
    sample: RowBatch | None = None  # Of the training rows.
    image_size: int | None = None  # Required exactly, but for rounding to whole patches.
    max_image_size: int | None = None  # Ignored by a family that has a fixed input size.
    center_crop: bool = False


@dataclass(frozen=True)
class EncoderFamily(ABC):
    model_class: str = "AutoModel"  # In `transformers`.

    kinds: ClassVar[tuple[str, ...]]  # Of the columns that it encodes.
    config_files: ClassVar[tuple[str, ...]] = (CONFIG_FILE,)  # What `build_encoder` depends on.
    pooled_vector_count: ClassVar[int] = 1  # `extract_features` returns this many times C values.
    # The fractions of the layers and of an image's side that pruned copies keep, cheapest first.
    pruning_fractions: ClassVar[Sequence[tuple[float, float]]] = ()

    def load_model(self, repository: ModelRepository, kind: str) -> Any:
        """Return a module with only the weights that the encoder uses, since they are hashed."""
        model, missing_keys = repository.load_model(self.model_class)
        if not self.is_encoder(model):
            raise UnsupportedEncoderError(repository.source, model.config.model_type, kind)
        if missing_keys := [key for key in missing_keys if "pooler" not in key]:
            raise MmedgeError(
                f"The encoder {repository.source!r} lacks weights, such as {missing_keys[0]}."
            )
        if hasattr(model, "pooler"):  # Unused, and randomly initialized if the files have none.
            model.pooler = None
        return model

    def is_encoder(self, model: Any) -> bool:
        """Whether `model` encodes this family's modality. Its `model_type` usually implies that."""
        return True

    def supports(self, model: Any) -> bool:
        """Whether `build_encoder` implements this model's configuration."""
        return self.is_encoder(model)

    @abstractmethod
    def build_preprocessor(
        self, repository: ModelRepository, model: Any, options: PreprocessingOptions
    ) -> Recipe:
        """Return the recipe that reproduces the model's preprocessing, and write its files."""

    @abstractmethod
    def build_encoder(
        self, repository: ModelRepository, model: Any, recipe: Recipe, prompt_count: int
    ) -> PretrainedEncoder:
        """Return a frozen module that takes the arrays that `recipe` makes."""

    @abstractmethod
    def extract_features(self, hidden: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Pool the output [B, T, C] of an encoder without prompts into one vector per row."""

    def list_pruning_configs(
        self, encoder: PretrainedEncoder, recipe: Recipe
    ) -> list[PruningConfig]:
        return build_pruning_configs(encoder, recipe, self.pruning_fractions)

    def get_lr_multipliers(self, encoder: nn.Module) -> dict[Tensor, float]:
        """Map trainable parameters to lr multipliers. Those that are absent have 1.

        With LayerScale folded in, DINOv2's early weights are a twentieth of the usual magnitude.
        The usual learning rate would overwrite them, and the features would collapse.
        """
        multipliers: dict[Tensor, float] = {}
        for module in encoder.modules():
            if isinstance(module, LoRALinear):
                multiplier = _compute_lr_multiplier(module.linear, _LORA_REFERENCE_STD)
                multipliers[module.adapter_out] = multiplier
            elif isinstance(module, nn.Linear) and module.weight.requires_grad:
                multiplier = _compute_lr_multiplier(module, _FINE_TUNING_REFERENCE_STD)
                multipliers |= dict.fromkeys(module.parameters(), multiplier)
        return multipliers


def _compute_lr_multiplier(linear: nn.Linear, reference_std: float) -> float:
    return min(1.0, float(linear.weight.detach().std()) / reference_std)
