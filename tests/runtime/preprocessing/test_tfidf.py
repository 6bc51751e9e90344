import random
from collections import Counter

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from mmedge.runtime.preprocessing.buckets import SINGLE_BUCKET, BucketLimit
from mmedge.runtime.preprocessing.tfidf import MAX_TERMS, count_terms, tokenize_words
from mmedge.runtime.row_warnings import format_warnings
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.train.data.column_roles import ColumnRoles
from mmedge.train.data.dataset import read_dataset
from mmedge.train.methods.gfun.views.vocabulary import fit_terms_recipe


def generate_texts(rng, text_count, max_word_count=8):
    def generate_word():
        return "".join(rng.choices("abcя😀", k=rng.randint(1, 6)))

    return [
        " ".join(generate_word() for _ in range(rng.randint(1, max_word_count)))
        for _ in range(text_count)
    ]


def list_terms(text):
    padded = [f" {word} " for word in text.split()]
    return padded + [word[i : i + 4] for word in padded for i in range(len(word) - 3)]


def fit_preprocessor(training_texts, directory, validation_texts=("one", "two")):
    rows = [
        {"t": text, "lang": "xx", "y": i % 2, "part": "train" if i < len(training_texts) else "val"}
        for i, text in enumerate([*training_texts, *validation_texts])
    ]
    roles = ColumnRoles("y", [("t", "text"), ("lang", "language")], "part")
    dataset = read_dataset(TableReader(rows), roles, 0)
    return fit_terms_recipe(dataset, directory / "v.terms.npz", 4).load_preprocessor(directory)


def compute_dense_weights(preprocessor, cells, limit=SINGLE_BUCKET, language="xx"):
    row_batch = RowBatch(len(cells), {"t": cells, "lang": [language] * len(cells)})
    prepared = preprocessor.prepare_inputs(row_batch, limit)
    rows = [np.zeros(preprocessor.recipe.size)]
    for bucket in prepared.buckets:
        assert bucket["ids"].shape[1] <= MAX_TERMS
        pairs = zip(bucket["ids"], bucket["weights"], strict=True)
        rows += [np.bincount(ids, weights, preprocessor.recipe.size) for ids, weights in pairs]
    return np.array(rows)[prepared.index]


def test_weights_match_scikit_learn_for_any_bucket_limit(tmp_path):
    rng = random.Random(0)
    training_texts, new_texts = generate_texts(rng, 200), generate_texts(rng, 40)
    counts = Counter(term for text in training_texts for term in set(list_terms(text)))
    known_terms = sorted(term for term, count in counts.items() if count >= 5)
    unknown_terms = sorted(
        {term for text in new_texts for term in list_terms(text)} - set(known_terms)
    )
    oracle = TfidfVectorizer(
        analyzer=list_terms, sublinear_tf=True, vocabulary=known_terms + unknown_terms
    )
    oracle.fit(training_texts).idf_[len(known_terms) :] = 1 + np.log(1 + len(training_texts))
    expected = oracle.transform(new_texts).toarray()[:, : len(known_terms)]
    preprocessor = fit_preprocessor(training_texts, tmp_path)
    assert len(preprocessor.vocabulary.hashes) == len(known_terms) < len(counts)
    actual = compute_dense_weights(preprocessor, new_texts)
    assert unknown_terms and (actual[:, 0] == 1).all()
    np.testing.assert_allclose(actual[:, 1:] @ actual[:, 1:].T, expected @ expected.T, atol=1e-5)
    np.testing.assert_array_equal(
        compute_dense_weights(preprocessor, new_texts, BucketLimit(7, 4)), actual
    )
    assert not compute_dense_weights(preprocessor, new_texts, language="yy").any()


def test_no_two_terms_or_languages_share_a_hash():
    texts = generate_texts(random.Random(1), 500)
    languages = np.repeat(np.arange(13), len(texts))
    _, hashes, _ = count_terms([text.split() for text in texts] * 13, languages, 4)
    unique_terms = {term for text in texts for term in list_terms(text)}
    assert len(set(hashes.tolist())) == 13 * len(unique_terms)


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["Červená SUKNĚ,", "(dlouhá)"], ["červená", "sukně", "dlouhá"]),
        (["हिन्दी भाषा"], ["हिन्दी", "भाषा"]),
        (["e\u0301te\u0301\u00a0ΟΔΟΣ"], ["été", "οδοσ"]),  # noqa: RUF001
        (["KIRMIZI İPEK", "k\u0131rm\u0131z\u0131"], ["kirmizi", "ipek", "kirmizi"]),
        (["红裙 साड़ी।"], ["红", "裙", "साड़ी"]),
        (["?!", ""], []),
    ],
)
def test_words_are_normalized_and_split_in_each_script(cells, words):
    assert tokenize_words(cells) == words


def test_a_long_text_keeps_its_largest_weights_and_punctuation_has_no_terms(tmp_path):
    long_text = " ".join(generate_texts(random.Random(2), 3500, 1))
    training_texts = [long_text, "a b", "b c"] * 5
    preprocessor = fit_preprocessor(training_texts, tmp_path)
    actual, punctuation_weights = compute_dense_weights(preprocessor, [long_text, "?!"])
    assert len(set(list_terms(long_text))) > np.count_nonzero(actual) == MAX_TERMS
    oracle = TfidfVectorizer(analyzer=list_terms, sublinear_tf=True).fit_transform(training_texts)
    largest_weights = np.sort(oracle.toarray()[0])[1 - MAX_TERMS :]
    np.testing.assert_allclose(np.sort(actual[1:])[1 - MAX_TERMS :], largest_weights, atol=1e-6)
    assert punctuation_weights.tolist() == [1] + [0] * (len(punctuation_weights) - 1)


def test_whitespace_does_not_count_toward_the_character_limit():
    assert tokenize_words(["hello" + " \n" * 50_000 + "world"]) == ["hello", "world"]


@pytest.mark.parametrize("has_unknown_validation_text", [False, True])
def test_doubtful_rows_get_warnings(has_unknown_validation_text, tmp_path):
    validation_texts = ["dog dog", "zzz" if has_unknown_validation_text else "gate gate"]
    preprocessor = fit_preprocessor(
        ["dog", "gate", "dog gate", "gate dog"] * 2, tmp_path, validation_texts
    )
    cells = ["dog", "ด่วน", "dog", "dog " * 6000, "dog" + " " * 30_000 + "gate", ""]
    batch = RowBatch(6, {"t": cells, "lang": ["xx", "xx", "yy", "xx", "xx", "xx"]})
    expected = {2: "column 'lang': a missing or unseen language", 3: "column 't': truncated"}
    if not has_unknown_validation_text:  # Otherwise such rows are ordinary.
        expected[1] = "column 't': unreadable to the encoder"
    assert format_warnings(preprocessor.prepare_inputs(batch, SINGLE_BUCKET).warnings) == expected
