"""Stemmed BM25."""

import logging
import re

import bm25s
import numpy as np
import snowballstemmer
from bm25s.stopwords import STOPWORDS_EN_PLUS
from numpy.typing import NDArray

Scores = NDArray[np.float32]

# These tell tools apart, as in `scroll_up` and `scroll_down`.
STOPWORDS = frozenset(STOPWORDS_EN_PLUS) - {"all", "down", "off", "out", "up"}
WITHIN_NAMES = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|_")
# Chinese and Japanese have no spaces, so each character counts as a word.
WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W_\u3040-\u30ff\u4e00-\u9fff]+")
CAMEL_CASE = re.compile(r"\b[A-Za-z][a-z]*[A-Z][a-z]+\b")

logging.getLogger("bm25s").setLevel(logging.WARNING)  # It sets DEBUG for itself.


class KeywordIndex:
    def __init__(self, documents: list[str]) -> None:
        self._size = len(documents)
        self._stemmer = snowballstemmer.stemmer("english")
        self._bm25 = bm25s.BM25()
        # BM25 can't index a document with no words.
        self._bm25.index([self._terms(text) or ["_"] for text in documents], show_progress=False)

    def scores(self, query: str) -> Scores:
        if not (terms := self._terms(query)):
            return np.zeros(self._size, np.float32)
        return np.asarray(self._bm25.get_scores(terms), np.float32)

    def _terms(self, text: str) -> list[str]:
        # `GitHub` is found by `github` as well as by its parts.
        words = WORD.findall(" ".join([spaced(text), *CAMEL_CASE.findall(text)]).lower())
        return list(self._stemmer.stemWords([word for word in words if word not in STOPWORDS]))


def spaced(name: str) -> str:
    """`readTextFile` and `read_text_file` as words."""
    return WITHIN_NAMES.sub(" ", name)
