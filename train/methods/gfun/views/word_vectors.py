"""Reading and validating word vectors in fastText's `.vec` format."""

import gzip
import logging
import zlib
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.errors import MmedgeError, format_value
from mmedge.runtime.preprocessing.tfidf import tokenize_words

log = logging.getLogger(__name__)


def check_vector_files(paths: Mapping[str, Path], training_languages: Collection[str]) -> None:
    """`paths` are by language."""
    if not any(language in training_languages for language in paths):
        raise MmedgeError(
            f"No training row has text in {', '.join(paths)}. Pass --word-vectors for one of the "
            f"table's languages: {format_value(list(training_languages), 200)}."
        )
    if unused := sorted(paths.keys() - training_languages):
        log.warning(f"The languages {format_value(unused)} have word vectors but no training row.")
    if missing := sorted(set(training_languages) - paths.keys()):
        log.warning(f"The table's languages {format_value(missing, 200)} have no word vectors.")
    path_by_size = {read_word_vectors(path, 1)[1].shape[1]: path for path in paths.values()}
    if len(path_by_size) > 1:
        sizes = " and ".join(f"{size} in {path}" for size, path in path_by_size.items())
        raise MmedgeError(
            f"The word vectors' dimension is {sizes}. Expected files aligned to one space."
        )


def read_word_vectors(path: Path, max_word_count: int) -> tuple[list[str], Array]:
    """The file's first `max_word_count` unique words, and their L2-normalized vectors."""
    words, vectors = [], list[Array]()
    for word, values in _read_entries(path, max_word_count):
        try:
            vector = np.array(values.split(), np.float32)
        except ValueError:
            vector = np.array([np.nan])
        if not np.isfinite(vector).all() or (vectors and len(vector) != len(vectors[0])):
            raise MmedgeError(
                f"{path}: the line of {word!r} has an invalid number, or a different number of "
                "values than the lines before it. Expected fastText's .vec format."
            )
        words.append(word)
        vectors.append((vector / max(float(np.linalg.norm(vector)), 1e-12)).astype(np.float16))
    return words, np.stack(vectors)


def _read_entries(path: Path, max_word_count: int) -> Iterator[tuple[str, str]]:
    """Files are sorted by frequency, so of words that differ only in case the first is kept."""
    open_file, unique_words = gzip.open if path.suffix.lower() == ".gz" else open, set[str]()
    try:  # Invalid UTF-8 is replaced, since such a word cannot match any word in a table.
        with open_file(path, "rt", encoding="utf-8-sig", errors="replace", newline="\n") as file:
            lines = filter(str.strip, file)
            first_entry = [line for line in islice(lines, 1) if not _is_header(line)]
            for line in chain(first_entry, lines):
                token, _, values = line.replace("\t", " ").partition(" ")
                words, is_phrase = tokenize_words([token]), values.lstrip()[:1].isalpha()
                # `don't` tokenizes to two words, and `c++` must not be read as `c`.
                is_word = len(words) == 1 and len(words[0]) >= len(token) and not is_phrase
                if is_word and words[0] not in unique_words and values.strip():
                    unique_words.add(words[0])
                    yield words[0], values
                    if len(unique_words) == max_word_count:
                        return
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise MmedgeError(f"{path} is corrupt or is not a gzip file: {error}") from error
    if not unique_words:
        raise MmedgeError(
            f"{path} holds no word vectors. Expected a word and its values on each line."
        )


def _is_header(line: str) -> bool:
    return all(map(str.isdecimal, line.split()))
