"""Turns tools into vectors, off the event loop, and keeps them on disk."""

import asyncio
import contextlib
import hashlib
import importlib.util
import io
import logging
import os
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runwright.errors import Unavailable
from runwright.settings import Settings
from runwright.store.files import write_atomically
from runwright.tools.search.model import EmbeddingModel

Vectors = NDArray[np.float32]

UNUSED_SECONDS = 30 * 86_400
STEP = 16
"""Texts to a thread at a time, so that cancelling is quick."""

logger = logging.getLogger(__name__)


def choose_embedder(settings: Settings) -> "Embedder | None":
    libraries = ("onnxruntime", "tokenizers", "huggingface_hub")
    if settings.tool_search == "auto" and all(map(importlib.util.find_spec, libraries)):
        return Embedder(settings, required=False)
    return Embedder(settings, required=True) if settings.tool_search == "hybrid" else None


class Embedder:
    def __init__(self, settings: Settings, *, required: bool) -> None:
        self.required = required
        """If not, keywords serve alone while the model is slow to come, or if it never does."""
        self.wait = settings.embedding_wait
        self._name = settings.embedding_model
        self._folder = settings.home / "tool-vectors"
        self._model: Future[EmbeddingModel] | None = None

    async def query(self, text: str) -> Vectors:
        return await asyncio.to_thread((await self._loaded()).embed, text)

    async def documents(self, texts: list[str]) -> Vectors:
        model = await self._loaded()
        digest = hashlib.sha256(ascii([self._name, texts]).encode()).hexdigest()
        path = self._folder / f"{digest}.npy"
        with contextlib.suppress(OSError, ValueError, EOFError):
            os.utime(path)
            return np.asarray(await asyncio.to_thread(np.load, path))
        rows: list[Vectors] = []
        for start in range(0, len(texts), STEP):
            rows += await asyncio.to_thread(list, map(model.embed, texts[start : start + STEP]))
        vectors = np.stack(rows)
        await asyncio.to_thread(_store, path, vectors)
        return vectors

    async def _loaded(self) -> EmbeddingModel:
        if self._model is None:
            self._model = Future()
            self._model.set_running_or_notify_cancel()
            # A daemon, so that a download doesn't keep the process from ending.
            threading.Thread(target=self._load, args=(self._model,), daemon=True).start()
        return (
            self._model.result() if self._model.done() else await asyncio.wrap_future(self._model)
        )

    def _load(self, model: Future[EmbeddingModel]) -> None:
        try:
            model.set_result(EmbeddingModel(self._name))
        except Unavailable as error:
            if not self.required:
                logger.warning("Tools are searched by keyword alone. %s", error)
            model.set_exception(error)


def _store(path: Path, vectors: Vectors) -> None:
    with contextlib.suppress(OSError):
        np.save(file := io.BytesIO(), vectors)
        write_atomically(path, file.getvalue())
        for other in path.parent.iterdir():
            if other.stat().st_mtime < time.time() - UNUSED_SECONDS:
                other.unlink()
