"""Turns tools into vectors on a thread, and caches the vectors on disk."""

import asyncio
import contextlib
import hashlib
import importlib.util
import io
import logging
import os
import threading
from concurrent.futures import Future
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runwright.errors import Unavailable
from runwright.settings.tools import ToolSettings
from runwright.store.files import delete_older, write_atomically
from runwright.unicode import without_surrogates

Vectors = NDArray[np.float32]

UNUSED_SECONDS = 30 * 86_400
STEP = 16
"""How many texts a thread embeds at a time. A small step makes cancelling quick."""

logger = logging.getLogger(__name__)


WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")
MAX_TOKENS = 128


class EmbeddingModel:
    """A sentence embedding model in ONNX, from the Hugging Face hub or a folder."""

    def __init__(self, name: str) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        try:
            import onnxruntime
            from tokenizers import Tokenizer

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            self._tokenizer = Tokenizer.from_file(_find(name, "tokenizer.json")).compile()
            self._session = onnxruntime.InferenceSession(
                _find(name, *WEIGHTS), options, providers=["CPUExecutionProvider"]
            )
        except ImportError:
            raise Unavailable("Hybrid search needs runwright's extra `semantic`.") from None
        except Exception as error:  # The three libraries' errors share no base.
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise Unavailable(
                f"Can't load the embedding model {name}: {cause}. Name a folder that has it in "
                "RUNWRIGHT_EMBEDDING_MODEL, or set RUNWRIGHT_TOOL_SEARCH=keyword."
            ) from None
        self._inputs = [each.name for each in self._session.get_inputs()]

    def embed(self, text: str) -> Vectors:
        """Returns a text's unit vector."""
        return unit(self.embed_tokens(text).mean(axis=0))

    def embed_tokens(self, text: str) -> Vectors:
        """Returns each token's vector. In a quantized batch, texts would affect each other."""
        valid = without_surrogates(text)
        *tokens, end = self._tokenizer.encode(valid, padding=None, truncation=None).ids
        ids = np.array([[*tokens[: MAX_TOKENS - 1], end]], np.int64)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        states = self._session.run(None, {name: given[name] for name in self._inputs})[0][0]
        return np.asarray(states, np.float32)


def unit(vectors: Vectors) -> Vectors:
    """Scales a vector, or each row, to length 1. One of length 0 stays so."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-9), np.float32)


def _find(model: str, *choices: str) -> str:
    """Returns the path of the model's first file among `choices`, downloading if none is here."""
    if (folder := Path(model).expanduser()).is_dir():
        present = [str(folder / file) for file in choices if (folder / file).is_file()]
    else:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

        cached = (try_to_load_from_cache(model, file) for file in choices)
        if not (present := [path for path in cached if isinstance(path, str)]):
            for file in choices:
                try:
                    return hf_hub_download(model, file)
                except RemoteEntryNotFoundError:
                    continue
    if not present:
        raise FileNotFoundError(f"it has no {' or '.join(choices)}")
    return present[0]


def choose_embedder(settings: ToolSettings) -> "Embedder | None":
    libraries = ("onnxruntime", "tokenizers", "huggingface_hub")
    if settings.tool_search == "auto" and all(map(importlib.util.find_spec, libraries)):
        return Embedder(settings, required=False)
    return Embedder(settings, required=True) if settings.tool_search == "hybrid" else None


class Embedder:
    def __init__(self, settings: ToolSettings, *, required: bool) -> None:
        self.required = required
        """If not, keywords serve alone while the model is slow to come, or if it never does."""
        self.wait = settings.embedding_wait
        self._name = settings.embedding_model
        self._folder = settings.home / "tool-vectors"
        self._model: Future[EmbeddingModel] | None = None

    async def query(self, text: str) -> Vectors:
        """Returns the vector of each of the text's tokens."""
        return await asyncio.to_thread((await self._loaded()).embed_tokens, text)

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
        delete_older(path.parent, UNUSED_SECONDS)
