"""Ranks one user's tools for a query."""

import asyncio
import logging
import re
import time
from collections import defaultdict

import bm25s
import numpy as np
import snowballstemmer
from bm25s.stopwords import STOPWORDS_EN_PLUS
from numpy.typing import NDArray

from runwright.concurrency import TaskSet
from runwright.errors import Unavailable
from runwright.tools.search.embedder import Embedder, Vectors, unit
from runwright.tools.server import ToolList
from runwright.tools.source import Tool

KEYWORD_WEIGHT = 0.25
"""The weight of the keyword z-score, where that of the embedding z-score is 1."""
UNRELATED_COSINE = 0.2
"""A search finds nothing if no word matches and no tool is at least this similar."""
RERANKED = 60
"""How many of the best tools are ranked again, by each token of the query."""
INDEXED_CHARACTERS = 2000
SERVER_CHARACTERS = 200
"""How much of what a server says of itself is indexed with each of its tools."""
KEPT_INDEXES = 4


Scores = NDArray[np.float32]

# These tell tools apart, as in `scroll_up` and `scroll_down`.
STOPWORDS = frozenset(STOPWORDS_EN_PLUS) - {"all", "down", "off", "out", "up"}
WITHIN_NAMES = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|_")
# Chinese and Japanese have no spaces, so each character counts as a word.
WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W_\u3040-\u30ff\u4e00-\u9fff]+")
CAMEL_CASE = re.compile(r"\b[A-Za-z][a-z]*[A-Z][a-z]+\b")

logging.getLogger("bm25s").setLevel(logging.WARNING)  # It sets DEBUG for itself.


class KeywordIndex:
    """Scores documents for a query with BM25, on stemmed words."""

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
    """Splits a name such as `readTextFile` or `read_text_file` into words."""
    return WITHIN_NAMES.sub(" ", name)


class ToolSearch:
    """Searches tools, and keeps an index for each set of servers that was searched recently."""

    def __init__(self, embedder: Embedder | None) -> None:
        self._embedder = embedder
        self._tasks = TaskSet()
        self._indexes: dict[tuple[ToolList, ...], _Index] = {}

    async def best(
        self, tool_lists: list[ToolList], query: str, limit: int
    ) -> list[tuple[ToolList, Tool]]:
        if not (key := tuple(tool_list for tool_list in tool_lists if tool_list.searchable)):
            return []
        index = self._indexes.pop(key, None) or _Index(key, self._embedder, self._tasks)
        self._indexes[key] = index
        if len(self._indexes) > KEPT_INDEXES:
            self._indexes.pop(next(iter(self._indexes))).stop_embedding()
        return await index.best(query, limit)

    async def aclose(self) -> None:
        await self._tasks.aclose()


class _Index:
    def __init__(
        self, tool_lists: tuple[ToolList, ...], embedder: Embedder | None, tasks: TaskSet
    ) -> None:
        self._tools = [
            (tool_list, tool) for tool_list in tool_lists for tool in tool_list.searchable
        ]
        self._named: dict[str, list[int]] = defaultdict(list)
        for position, (tool_list, tool) in enumerate(self._tools):
            for name in (tool.name, f"{tool_list.server}.{tool.name}"):
                self._named[_plain(name)].append(position)
        documents = [_for_keywords(tool_list, tool) for tool_list, tool in self._tools]
        self._keywords = asyncio.get_running_loop().run_in_executor(None, KeywordIndex, documents)
        self._embedder = embedder
        self._vectors = tasks.start(_embed(tool_lists, embedder)) if embedder else None
        self._centre: Vectors | None = None
        self._since = time.monotonic()

    async def best(self, query: str, limit: int) -> list[tuple[ToolList, Tool]]:
        scores = keywords = (await asyncio.shield(self._keywords)).scores(query)
        found = keywords > 0
        if self._embedder and (vectors := await self._ready_vectors(self._embedder)) is not None:
            tokens = await self._embedder.query(spaced(query))
            # Unlike `@`, this wakes no BLAS threads, which would then spin on the other cores.
            cosines = np.vecdot(vectors, unit(tokens.mean(axis=0)))
            if found.any() or cosines.max() >= UNRELATED_COSINE:
                found |= cosines > 0
                scores = _combined(cosines, keywords)
                best = np.argsort(-scores)[:RERANKED]
                again = _combined(self._token_scores(vectors, best, tokens), keywords[best])
                scores[best] = scores.max() + again - again.min()
        named = self._named.get(_plain(query), [])
        scores[named], found[named] = np.inf, True
        positions = np.flatnonzero(found)
        ranked = positions[np.argsort(-scores[positions], kind="stable")[:limit]]
        return [self._tools[position] for position in ranked]

    def stop_embedding(self) -> None:
        if self._vectors:
            self._vectors.cancel()

    def _token_scores(self, vectors: Vectors, chosen: NDArray[np.intp], tokens: Vectors) -> Scores:
        """Scores tools so that the query's few telling words count for more than its filler.

        What all tools have in common is taken out of their vectors first.
        """
        if self._centre is None:
            self._centre = vectors.mean(axis=0)
        matches = np.vecdot(unit(vectors[chosen] - self._centre)[:, None], tokens)
        return np.asarray(np.cbrt((np.maximum(matches, 0) ** 3).mean(axis=1)), np.float32)

    async def _ready_vectors(self, embedder: Embedder) -> Vectors | None:
        """Returns the tools' vectors, or None if keywords must serve alone for now."""
        if self._vectors is None:
            return None
        required = embedder.required
        if not self._vectors.done():
            timeout = max(0, self._since + embedder.wait - time.monotonic())
            await asyncio.wait([self._vectors], timeout=None if required else timeout)
        if not self._vectors.done() or self._vectors.cancelled():
            return None
        if isinstance(vectors := self._vectors.result(), Unavailable):
            if required:
                raise Unavailable(*vectors.args)
            return None
        return vectors


async def _embed(tool_lists: tuple[ToolList, ...], embedder: Embedder) -> Vectors | Unavailable:
    try:
        parts = [
            await embedder.documents([_for_meaning(tool) for tool in tool_list.searchable])
            for tool_list in tool_lists
        ]
    except Unavailable as error:
        return error
    return np.concatenate(parts)


def _for_keywords(tool_list: ToolList, tool: Tool) -> str:
    """Returns the text to index for a tool. The name is repeated to double its weight."""
    properties = tool.input_schema.get("properties")
    parameters = " ".join(properties) if isinstance(properties, dict) else ""
    about = (tool_list.description or tool_list.instructions)[:SERVER_CHARACTERS]
    texts = (
        tool_list.server,
        about,
        tool.name,
        tool.name,
        tool.description,
        parameters,
        *tool.tags,
    )
    return " ".join(text[:INDEXED_CHARACTERS] for text in texts)


def _for_meaning(tool: Tool) -> str:
    return f"{spaced(tool.name)}: {tool.description}"[:INDEXED_CHARACTERS]


def _plain(name: str) -> str:
    return name.lower().replace("-", "_")


def _combined(meaning: Scores, keywords: Scores) -> Scores:
    return _standardized(meaning) + KEYWORD_WEIGHT * _standardized(keywords)


def _standardized(scores: Scores) -> Scores:
    return np.asarray((scores - scores.mean()) / (scores.std() or 1), np.float32)
