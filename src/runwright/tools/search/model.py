"""A sentence embedding model in ONNX, from the Hugging Face hub or a folder."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runwright.errors import Unavailable
from runwright.unicode import without_surrogates

WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")
MAX_TOKENS = 128


class EmbeddingModel:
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

    def embed(self, text: str) -> NDArray[np.float32]:
        """A unit vector. One text at a time, since quantizing makes a batch's texts interact."""
        valid = without_surrogates(text)
        *tokens, end = self._tokenizer.encode(valid, padding=None, truncation=None).ids
        ids = np.array([[*tokens[: MAX_TOKENS - 1], end]], np.int64)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        states = self._session.run(None, {name: given[name] for name in self._inputs})[0][0]
        vector = states.mean(axis=0)
        return np.asarray(vector / np.linalg.norm(vector), np.float32)


def _find(model: str, *choices: str) -> str:
    """The first of these files that the model has. The hub is asked only if none is here yet."""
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
