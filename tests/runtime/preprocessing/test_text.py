import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from mmedge.runtime.preprocessing.buckets import SINGLE_BUCKET
from mmedge.runtime.preprocessing.text import TextRecipe
from mmedge.runtime.row_warnings import format_warnings
from mmedge.runtime.tables.row_batch import RowBatch

VOCABULARY = [
    "[CLS]",
    "[SEP]",
    "[UNK]",
    "dog",
    "gate",
    "query",
    "[",
    "]",
    "sep",
    "\u0434",
    "##\u0430",
]
THAI, RUSSIAN = "พัสดุมาถึงช้ามาก", "\u0434\u0430"
RECIPE = TextRecipe(columns=["a", "b"], max_tokens=9, prefix=[0], separator=[1], suffix=[1])
TRUNCATED, UNREADABLE = "column 'a': truncated", "column 'a': unreadable to the encoder"


def build_wordpiece():
    ids = {token: i for i, token in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(VOCABULARY[:3])
    return tokenizer


@pytest.fixture
def tokenize(tmp_path):
    """Return a function that maps rows to their space-joined tokens and their warnings."""

    def tokenize_rows(rows, recipe=RECIPE, tokenizer=None):
        tokenizer = tokenizer or build_wordpiece()
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        batch = RowBatch(len(rows), dict(zip("ab", zip(*rows, strict=True), strict=True)))
        prepared = recipe.load_preprocessor(tmp_path).prepare_inputs(batch, SINGLE_BUCKET)
        (bucket,) = prepared.buckets
        sequences = zip(bucket["tokens"], bucket["lengths"], strict=True)
        texts = [" ".join(map(tokenizer.id_to_token, ids[:length])) for ids, length in sequences]
        return [[None, *texts][i] for i in prepared.index], format_warnings(prepared.warnings)

    return tokenize_rows


def test_columns_share_max_tokens_and_the_warning_names_the_truncated_one(tokenize):
    tokenizer = build_wordpiece()
    tokenizer.enable_padding(length=30)
    tokenizer.enable_truncation(2)
    dogs, gates = "dog " * 9, "gate " * 9
    rows = [("", "[SEP]"), (dogs, gates), ("", ""), ("dog", gates), (dogs, "gate"), (dogs, "gate")]
    texts, warnings = tokenize(rows, tokenizer=tokenizer)
    assert texts == [
        "[CLS] [ sep ] [SEP]",
        "[CLS] dog dog dog [SEP] gate gate gate [SEP]",
        None,
        "[CLS] dog [SEP] gate gate gate gate gate [SEP]",
        *["[CLS] dog dog dog dog dog [SEP] gate [SEP]"] * 2,
    ]
    second = "column 'b': truncated"
    assert warnings == {1: f"{TRUNCATED}; {second}", 3: second, 4: TRUNCATED, 5: TRUNCATED}


@pytest.mark.parametrize("truncates_left", [False, True])
@pytest.mark.parametrize(
    "filler",
    [" " * 1300, " " * 3_000_000, "\n\t " * 9000, " \u200b" * 9000],
    ids=["spaces", "megabytes", "whitespace", "zero-width"],
)
def test_characters_that_give_no_token_do_not_hide_later_words(filler, truncates_left, tokenize):
    recipe = RECIPE.model_copy(update={"truncates_left": truncates_left})
    texts, warnings = tokenize(
        [(f"dog{filler}gate", ""), (f"dog{filler}{'gate ' * 7}", "")], recipe
    )
    kept = "gate" if truncates_left else "dog"
    assert texts == ["[CLS] dog gate [SEP]", f"[CLS] {kept} {'gate ' * 6}[SEP]"]
    assert warnings == {1: TRUNCATED}


def test_a_cell_that_is_not_read_to_its_end_is_reported_as_truncated(tokenize):
    texts, warnings = tokenize([("dog " + "\u200b" * (1 << 20) + "gate", "")])
    assert (texts, warnings) == (["[CLS] dog [SEP]"], {0: TRUNCATED})


def test_a_shortened_recipe_warns_only_past_the_trained_limit(tokenize):
    texts, warnings = tokenize([("dog " * 7, ""), ("dog " * 8, "")], RECIPE.shorten(6).shorten(4))
    assert (texts, warnings) == (["[CLS] dog dog [SEP]"] * 2, {1: TRUNCATED})


def test_the_prompt_precedes_only_the_first_present_cell(tokenize):
    recipe = RECIPE.model_copy(update={"prompt": "query "})
    texts, _ = tokenize([("dog", "gate"), ("", "gate"), ("", "")], recipe)
    assert texts == ["[CLS] query dog [SEP] gate [SEP]", "[CLS] query gate [SEP]", None]


@pytest.mark.parametrize(("scripts", "expected"), [(None, [0, 1, 2]), (["LATIN"], [0, 1, 2, 3])])
def test_mostly_unknown_text_is_unreadable(scripts, expected, tokenize):
    cells = [THAI, f"dog gate dog {THAI}", "\u200b", RUSSIAN, "gate 😀", f"gate {RUSSIAN}", "dóg"]
    recipe = RECIPE.model_copy(update={"scripts": scripts})
    _, warnings = tokenize([(cell, "dog") for cell in cells], recipe)
    assert warnings == dict.fromkeys(expected, UNREADABLE)


def test_a_unigram_models_unknown_token_is_detected(tokenize):
    pieces = [(piece, -1.0) for piece in ("<s>", "</s>", "<unk>", "▁", "▁dog")]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=2))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    assert tokenize([("dog", ""), (THAI, "dog")], tokenizer=tokenizer)[1] == {1: UNREADABLE}


def test_bpe_dropout_is_disabled(tokenize):
    ids = {token: i for i, token in enumerate(["<s>", "</s>", "d", "o", "g", "do", "dog"])}
    tokenizer = Tokenizer(models.BPE(ids, [("d", "o"), ("do", "g")], dropout=1.0))
    assert tokenize([("dog", "")], tokenizer=tokenizer)[0] == ["<s> dog </s>"]
