import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mmedge.runtime.preprocessing.text import TextPreprocessor
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.train.encoders import text_defaults
from mmedge.train.encoders.repository import ModelRepository
from mmedge.train.encoders.tokenization import PretrainedTokenizer, load_tokenizer

ENGLISH, GERMAN, THAI, CODES = "ring twice please", "bitte zweimal klingeln", "ด่วน", "xqzt wvvk"


@pytest.fixture(scope="module")
def multilingual_directory(encoder, tmp_path_factory):
    """The tiny tokenizer, with German words and Thai."""
    directory = tmp_path_factory.mktemp("multilingual")
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder("bert"))
    thai_subwords = [f"{chr(0xE01 + i // 20)}{chr(0xE01 + i % 20)}" for i in range(100)]
    tokenizer.add_tokens([*GERMAN.split(), THAI, *thai_subwords])
    tokenizer.save_pretrained(directory)
    transformers.AutoConfig.from_pretrained(encoder("bert")).save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize(
    ("cells", "is_multilingual"),
    [
        ([ENGLISH, ""], False),
        ([ENGLISH] * 199 + [THAI], False),
        ([CODES], False),
        ([ENGLISH] * 19 + [THAI], True),
        ([GERMAN], True),
    ],
)
def test_the_multilingual_encoder_is_selected_only_if_it_reads_the_text_better(
    cells, is_multilingual, encoder, multilingual_directory, monkeypatch
):
    monkeypatch.setattr(text_defaults, "ENGLISH_ENCODER", str(encoder("bert")))
    monkeypatch.setattr(text_defaults, "MULTILINGUAL_ENCODER", multilingual_directory)
    source = text_defaults.select_text_encoder(RowBatch(len(cells), {"text": cells}))
    assert (source == multilingual_directory) == is_multilingual


@pytest.mark.parametrize(
    ("word_counts", "model_limit", "expected"),
    [
        ([5, 0], 512, 128),
        ([5], 32, 32),
        ([5] * 999 + [400], 512, 128),
        ([5] * 98 + [140] * 2, 128, 160),
        ([900], 128, 512),
    ],
)
def test_the_token_limit_covers_almost_every_row(word_counts, model_limit, expected, encoder):
    pretrained = load_tokenizer(ModelRepository(str(encoder("bert")), None))
    preprocessor = TextPreprocessor(pretrained.build_recipe(["text"], 512), pretrained.tokenizer)
    sample = RowBatch(len(word_counts), {"text": ["dog " * count for count in word_counts]})
    assert text_defaults.fit_token_limit(preprocessor, sample, model_limit) == expected


def test_a_byte_level_vocabulary_covers_only_the_scripts_that_it_has_subwords_of():
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    greek_subwords = [f"{chr(0x3B1 + i // 10)}{chr(0x3B1 + i % 10)}" for i in range(100)]
    latin_subwords = [f"{first}{second}" for first in "abcdefghijkl" for second in "abcdefghijkl"]
    words = [*greek_subwords, *latin_subwords, "\u0434\u0430"]
    tokens = [*byte_level.alphabet(), *(byte_level.pre_tokenize_str(word)[0][0] for word in words)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    recipe = PretrainedTokenizer(tokenizer, "", 8, False).build_recipe(["text"], 8)
    assert recipe.scripts == ["GREEK", "LATIN"]
