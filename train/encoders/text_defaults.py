"""The text encoder and the token limit that suit a table, for options that the user left out."""

import logging
import math
import re
from dataclasses import dataclass

import numpy as np

from mmedge.runtime.preprocessing.buckets import SINGLE_BUCKET
from mmedge.runtime.preprocessing.text import TextPreprocessor
from mmedge.runtime.row_warnings import WarningCause
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.train.encoders.repository import ModelRepository
from mmedge.train.encoders.tokenization import load_tokenizer

log = logging.getLogger(__name__)

ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

MAX_DEFAULT_TOKENS = 512
_MIN_DEFAULT_TOKENS, _TOKEN_LIMIT_MULTIPLE = 128, 32
_COVERED_ROW_FRACTION = 0.995

_MAX_UNREADABLE_FRACTION = 0.01
# BERT's vocabulary splits an English word into about 1.1 tokens, and a French one into 1.5 or more.
_MAX_ENGLISH_TOKENS_PER_WORD = 1.35
_MAX_TOKEN_COUNT_RATIO = 0.85  # Of the multilingual vocabulary to the English one, for a switch.
_WORD_PATTERN = re.compile(r"[^\W\d_]+")
_MAX_MEASURED_CHARACTERS = 256  # Per cell.


@dataclass(frozen=True)
class _VocabularyFit:
    unreadable_fraction: float  # Of the rows.
    tokens_per_word: float


def select_text_encoder(sample: RowBatch) -> str:
    """Return the English encoder, unless the multilingual one reads `sample` clearly better.

    Neither vocabulary has jargon or codes, so those do not justify the slower encoder.
    """
    english = _measure_vocabulary_fit(ENGLISH_ENCODER, sample)
    is_readable = english.unreadable_fraction < _MAX_UNREADABLE_FRACTION
    if is_readable and english.tokens_per_word <= _MAX_ENGLISH_TOKENS_PER_WORD:
        return ENGLISH_ENCODER
    multilingual = _measure_vocabulary_fit(MULTILINGUAL_ENCODER, sample)
    if not is_readable and 2 * multilingual.unreadable_fraction < english.unreadable_fraction:
        reason = f"cannot read {english.unreadable_fraction:.0%} of the training rows"
    elif multilingual.tokens_per_word < _MAX_TOKEN_COUNT_RATIO * english.tokens_per_word:
        reason = f"needs {english.tokens_per_word:.1f} tokens per word of this text"
    else:
        return ENGLISH_ENCODER
    log.info(
        f"The default English text encoder {reason}, so training uses the multilingual "
        f"{MULTILINGUAL_ENCODER} (--text-encoder)."
    )
    return MULTILINGUAL_ENCODER


def fit_token_limit(preprocessor: TextPreprocessor, sample: RowBatch, model_limit: int) -> int:
    """Return a limit that truncates almost no row, up to that of `preprocessor`.

    `model_limit` is the pretrained model's own default. It is exceeded only if the rows need it.
    """
    prepared = preprocessor.prepare_inputs(sample, SINGLE_BUCKET)
    lengths = np.concatenate([[0], *(bucket["lengths"] for bucket in prepared.buckets)])
    required = np.quantile(lengths[prepared.index], _COVERED_ROW_FRACTION, method="higher")
    limit = min(_MIN_DEFAULT_TOKENS, model_limit)
    if required > limit:
        limit = math.ceil(required / _TOKEN_LIMIT_MULTIPLE) * _TOKEN_LIMIT_MULTIPLE
    return min(limit, preprocessor.recipe.max_tokens)


def _measure_vocabulary_fit(source: str, sample: RowBatch) -> _VocabularyFit:
    pretrained = load_tokenizer(ModelRepository(source, None).resolve())
    recipe = pretrained.build_recipe(list(sample.columns), MAX_DEFAULT_TOKENS)
    prepared = TextPreprocessor(recipe, pretrained.tokenizer).prepare_inputs(sample, SINGLE_BUCKET)
    is_unreadable = np.zeros(sample.row_count, bool)
    for warning, row_indices in prepared.warnings.items():
        is_unreadable[row_indices] |= warning.cause == WarningCause.UNREADABLE
    cells = (cell for column in sample.columns.values() for cell in column)
    word_lists = [_WORD_PATTERN.findall(cell[:_MAX_MEASURED_CHARACTERS]) for cell in cells]
    texts = [" ".join(words).lower() for words in word_lists]
    encodings = pretrained.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    tokens_per_word = sum(map(len, encodings)) / max(1, sum(map(len, word_lists)))
    return _VocabularyFit(float(is_unreadable.mean()), tokens_per_word)
