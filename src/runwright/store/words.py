"""Splits text into the terms of the search index, in the same way for both databases.

Their own tokenizers differ, depend on a locale, and can't split Chinese or Thai.
"""

import hashlib
import itertools
import re
import unicodedata
from collections.abc import Iterator

MAX_WORD_LENGTH = 32
MAX_INDEXED_BYTES = 500_000
"""The most bytes of one text's distinct terms. Postgres refuses a vector of over 1 MB."""
SCOPE_LENGTH = 6

# Accents, and the vowel points that Hebrew and Arabic mostly leave out.
OPTIONAL_MARKS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u064b-\u065f\u0670]")
# Thai, Lao, Tibetan, Myanmar, Khmer, kana, Han and Hangul.
UNSPACED = (
    "\u0e01-\u0fff\u1000-\u109f\u1780-\u17d3\u3005\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7a3"
    "\U00020000-\U0003ffff"
)
# To `\w`, the vowel signs of India's scripts are no letters.
INDIC = "\u0900-\u0963\u0966-\u0dff"
WORD = re.compile(rf"([{UNSPACED}]+)|(?:[^\W_{UNSPACED}]+|[{INDIC}])+")


def indexed_terms(scope: str, text: str) -> str:
    """Returns the terms to store for a text, with spaces between them."""
    terms = _terms(scope, text, is_query=False)
    sizes = itertools.accumulate(len(term.encode()) + 1 for term in terms)
    return " ".join(t for t, size in zip(terms, sizes, strict=True) if size <= MAX_INDEXED_BYTES)


def query_terms(scope: str, query: str) -> list[str]:
    """Returns a query's terms. A text matches if each is a prefix of one of its terms."""
    return _terms(scope, query, is_query=True)


def _terms(scope: str, text: str, *, is_query: bool) -> list[str]:
    # With a prefix for each scope, one user's search never reads another's part of the index.
    prefix = hashlib.sha256(scope.encode(errors="replace")).hexdigest()[:SCOPE_LENGTH]
    return [prefix + word for word in dict.fromkeys(_words(text, is_query=is_query))]


def _words(text: str, *, is_query: bool) -> Iterator[str]:
    plain = OPTIONAL_MARKS.sub("", unicodedata.normalize("NFKD", text).casefold())
    for found in WORD.finditer(unicodedata.normalize("NFC", plain.replace("ı", "i"))):
        if run := found[1]:  # Where words have no spaces, each pair of characters is a term.
            count = max(1, len(run) - 1) if is_query else len(run)
            yield from (run[at : at + 2] for at in range(count))
        else:
            yield found[0][:MAX_WORD_LENGTH]
