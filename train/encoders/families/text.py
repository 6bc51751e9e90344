"""What all text families share: the tokenizer's recipe, and mean pooling."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.preprocessing.text import TOKENIZER_FILE, TextPreprocessor, TextRecipe
from mmedge.train.encoders.families.base import EncoderFamily, PreprocessingOptions
from mmedge.train.encoders.repository import ModelRepository
from mmedge.train.encoders.sequences import compute_masked_mean
from mmedge.train.encoders.text_defaults import MAX_DEFAULT_TOKENS, fit_token_limit
from mmedge.train.encoders.tokenization import load_tokenizer
from mmedge.train.encoders.transformers_encoder import get_first_position_id


class TextFamily(EncoderFamily):
    kinds = ("text",)

    def build_preprocessor(
        self, repository: ModelRepository, model: Any, options: PreprocessingOptions
    ) -> TextRecipe:
        assert options.output_directory is not None
        pretrained = load_tokenizer(repository)
        position_count = model.config.max_position_embeddings - get_first_position_id(model)
        max_tokens = min(options.max_tokens or MAX_DEFAULT_TOKENS, position_count)
        recipe = pretrained.build_recipe(options.columns, max_tokens)
        special_ids = recipe.prefix + recipe.separator + recipe.suffix
        max_id = max(*pretrained.list_reachable_ids(), *special_ids)
        if max_id >= model.config.vocab_size:
            raise repository.create_error(
                f"Its tokenizer has the token {pretrained.tokenizer.id_to_token(max_id)!r} with id "
                f"{max_id}, but the model has only {model.config.vocab_size} embeddings. After "
                "adding tokens, call resize_token_embeddings and save the model again."
            )
        column_count = len(options.columns)
        min_tokens = len(recipe.prefix + recipe.suffix) + column_count * (len(recipe.separator) + 1)
        if recipe.max_tokens < min_tokens:
            raise MmedgeError(
                f"{column_count} text columns need at least {min_tokens} tokens, and the limit is "
                f"{recipe.max_tokens}. Raise --max-tokens, or --ignore some columns."
            )
        tokenizer_json = pretrained.tokenizer.to_str()
        (options.output_directory / TOKENIZER_FILE).write_text(tokenizer_json, encoding="utf-8")
        if options.max_tokens is None and options.sample is not None:
            preprocessor = TextPreprocessor(recipe, pretrained.tokenizer)
            max_tokens = fit_token_limit(preprocessor, options.sample, pretrained.max_length)
        return recipe.model_copy(update={"max_tokens": max(min_tokens, max_tokens)})

    def extract_features(self, hidden: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        _, lengths = inputs
        return compute_masked_mean(hidden, lengths)
