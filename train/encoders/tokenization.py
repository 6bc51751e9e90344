"""A pretrained model's tokenizer, configured as `sentence-transformers` configures it."""

from collections import Counter
from dataclasses import dataclass

from tokenizers import Tokenizer, normalizers

from mmedge.runtime.preprocessing.readability import UNKNOWN_LETTERS, get_script
from mmedge.runtime.preprocessing.text import TextRecipe
from mmedge.runtime.preprocessing.tokenization import configure_tokenizer
from mmedge.train.encoders.repository import ModelRepository
from mmedge.train.encoders.sentence_config import read_input_config

# A vocabulary covers a script if it has this many subwords of it, or this many single letters, as
# for Chinese. BERT's English vocabulary has at most 11 and 488 for any script but Latin.
_MIN_SUBWORD_COUNT, _MIN_LETTER_COUNT = 100, 1000


@dataclass(frozen=True)
class PretrainedTokenizer:
    tokenizer: Tokenizer
    prompt: str
    max_length: int  # The model's own default, in tokens.
    truncates_left: bool

    def build_recipe(self, columns: list[str], max_tokens: int) -> TextRecipe:
        single, pair = self.tokenizer.encode("a"), self.tokenizer.encode("a", "a")
        start, end = _find_span(single.sequence_ids, 0)
        separator = slice(_find_span(pair.sequence_ids, 0)[1], _find_span(pair.sequence_ids, 1)[0])
        return TextRecipe(
            columns=columns,
            max_tokens=max_tokens,
            prefix=single.ids[:start],
            separator=pair.ids[separator],
            suffix=single.ids[end:],
            prompt=self.prompt,
            truncates_left=self.truncates_left,
            scripts=self._list_scripts(),
        )

    def count_prompt_tokens(self) -> int:
        """Count the tokens before a row's text, including the leading special tokens."""
        return (
            _find_span(self.tokenizer.encode(self.prompt).sequence_ids, 0)[1] if self.prompt else 0
        )

    def list_reachable_ids(self) -> list[int]:
        """List the ids that a cell can produce. It cannot produce those of special tokens."""
        added_tokens = self.tokenizer.get_added_tokens_decoder()
        special_ids = {i for i, token in added_tokens.items() if token.special}
        return [i for i in self.tokenizer.get_vocab().values() if i not in special_ids]

    def _list_scripts(self) -> list[str]:
        subword_counts, letter_counts = Counter[str](), Counter[str]()
        decoder = self.tokenizer.decoder  # A byte-level vocabulary spells bytes as Latin letters.
        for token in self.tokenizer.get_vocab():
            text = token if token.isascii() or decoder is None else decoder.decode([token])
            if scripts := [*filter(None, map(get_script, text))]:
                (subword_counts if len(scripts) > 1 else letter_counts)[scripts[-1]] += 1
        covered = {script for script, _ in (subword_counts + letter_counts).most_common(1)}
        covered |= {script for script, n in subword_counts.items() if n >= _MIN_SUBWORD_COUNT}
        covered |= {script for script, n in letter_counts.items() if n >= _MIN_LETTER_COUNT}
        return sorted(covered)


def load_tokenizer(repository: ModelRepository) -> PretrainedTokenizer:
    wrapper, config = repository.load_tokenizer(), read_input_config(repository)
    if not hasattr(wrapper, "backend_tokenizer"):
        raise repository.create_error(
            f"Its tokenizer, {type(wrapper).__name__}, runs only in Python, so a bundle cannot "
            "include it. Choose a model that has a tokenizer.json."
        )
    if len(wrapper) <= len(wrapper.all_special_ids):
        raise repository.create_error("It has no tokenizer files, such as tokenizer.json.")
    tokenizer = configure_tokenizer(wrapper.backend_tokenizer)
    if config.is_lowercased:
        steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    try:
        tokenizer.encode(f"a {UNKNOWN_LETTERS}")
    except Exception as error:  # tokenizers raises no subclass.
        raise repository.create_error(f"Its tokenizer fails on unknown text: {error}.") from error
    max_length = config.max_length or int(wrapper.model_max_length)
    return PretrainedTokenizer(
        tokenizer, config.prompt, max_length, wrapper.truncation_side == "left"
    )


def _find_span(sequence_ids: list[int | None], sequence_id: int) -> tuple[int, int]:
    """Return the start and end index of one input's tokens in an encoding."""
    start = sequence_ids.index(sequence_id)
    return start, start + sequence_ids.count(sequence_id)
