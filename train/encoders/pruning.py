"""Smaller copies of an encoder: fewer layers, or fewer pixels."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from mmedge.runtime.bundle.spec import Recipe
from mmedge.runtime.preprocessing.image import ImageRecipe
from mmedge.train.encoders.pretrained import find_pretrained_encoders
from mmedge.train.encoders.prompted import NativeEncoder

_LAST_LAYER_COST = 0.2  # Relative to a full layer, when it computes only the prompts and CLS.


@dataclass(frozen=True)
class PruningConfig:
    depth: int
    drops_layers: bool
    recipe: Recipe
    flop_fraction: float  # The approximate FLOPs, as a fraction of the unpruned encoder's.
    description: str


def list_pruning_configs(module: nn.Module, recipe: Recipe) -> list[PruningConfig]:
    """List the configurations to distill for the encoder in `module`, cheapest first."""
    return [
        config
        for _, encoder in find_pretrained_encoders(module)
        for config in encoder.family.list_pruning_configs(encoder, recipe)
    ]


def build_pruning_configs(
    module: nn.Module, recipe: Recipe, fractions: Iterable[tuple[float, float]]
) -> list[PruningConfig]:
    """Build the distinct configurations for pairs of `depth_fraction` and `side_fraction`."""
    configs = (build_pruning_config(module, recipe, *pair) for pair in fractions)
    return list({config.description: config for config in configs if config}.values())


def build_pruning_config(
    module: nn.Module, recipe: Recipe, depth_fraction: float, side_fraction: float
) -> PruningConfig | None:
    """Keep those fractions of the layers and of an image's side. None if nothing is pruned."""
    encoder = next(iter(_list_native_encoders(module)), None)
    if encoder is None:
        return None
    full_depth = len(encoder.layers.blocks)
    last_layer_cost = 1.0 if encoder.prompts is None else _LAST_LAYER_COST
    depth = max(1, round(full_depth * depth_fraction))
    cost = (depth - 1 + last_layer_cost) / (full_depth - 1 + last_layer_cost)
    changes = [f"{depth} of {full_depth} layers"] if depth < full_depth else []
    if isinstance(recipe, ImageRecipe):
        full_grid_size = recipe.size // recipe.patch
        grid_size = min(full_grid_size, max(2, round(full_grid_size * side_fraction)))
        recipe = _resize_recipe(recipe, grid_size * recipe.patch)
        cost *= (grid_size**2 + 9) / (full_grid_size**2 + 9)
        changes += [f"{recipe.size} px"] if grid_size < full_grid_size else []
    return (
        PruningConfig(depth, depth < full_depth, recipe, cost, ", ".join(changes))
        if changes
        else None
    )


def prune_encoder[M: nn.Module](module: M, config: PruningConfig) -> M:
    """Return a copy of `module` with its encoder pruned."""
    module = copy.deepcopy(module)
    for encoder in _list_native_encoders(module):
        encoder.prune(config.depth, config.recipe)
    return module


def _list_native_encoders(module: nn.Module) -> list[NativeEncoder]:
    return [child for child in module.modules() if isinstance(child, NativeEncoder)]


def _resize_recipe(recipe: ImageRecipe, size: int) -> ImageRecipe:
    shortest_edge = recipe.shortest_edge and recipe.shortest_edge * size // recipe.size
    return recipe.model_copy(update={"size": size, "shortest_edge": shortest_edge})
