"""Strict stand-ins for every test, and OpenRouter's real list and schemas where they are at hand.

The real files are not part of the project. Without them the same tests run on a list of our own.
"""

import functools
import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from runwright.testing import ModelServer, completions, listed_model
from runwright.testing.composio import ComposioStandIn

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "openrouter"


def reasons(*efforts, mandatory=False):
    """The first effort is the default."""
    listed = {"mandatory": mandatory, "default_enabled": True}
    return listed | {"supported_efforts": list(efforts), "default_effort": efforts[0]}


def _like_the_real_list():
    """The best of each band reasons, and has twins that look better and must not be picked."""
    best = [
        ("anthropic/sage", 5, 25, 63, reasons("high", "max", "medium", "low")),
        ("bolt/thinker", 2, 6, 60, reasons("high", "low", mandatory=True)),
        ("cora/deep", 3, 15, 59, reasons("max", "high", "low")),
        ("dune/flash", 0.4, 2, 56, reasons("medium", "high", "low", mandatory=True)),
        ("echo/quick", 0.2, 1.2, 52, reasons("medium", "none")),
        ("fern/plain", 0.1, 0.2, 40, None),
    ]
    return [
        listed_model(id + twin, prompt * part, output * part, rating=rating, reasoning=reasoning)
        for id, prompt, output, rating, reasoning in best
        for twin, part in {"": 1, ":batch": 0.5, ":free": 0}.items()
    ]


LISTS = {"own": _like_the_real_list()}
"""Lists of models by name. Parametrize over the names."""
if (SAMPLES / "models.json").exists():
    real = json.loads((SAMPLES / "models.json").read_text())
    LISTS["real"] = real["data"] if isinstance(real, dict) else real


@pytest.fixture(autouse=True)
def strict_stand_ins(monkeypatch):
    """Also fails a test in which a request or a scripted reply broke OpenRouter's schemas."""
    exchanges, begin = [], ModelServer._begin

    def begin_and_keep(server, request):
        exchanges.append(exchange := begin(server, request))
        return exchange

    monkeypatch.setattr(ModelServer, "strict", True)
    monkeypatch.setattr(ComposioStandIn, "strict", True)
    monkeypatch.setattr(ModelServer, "_begin", begin_and_keep)
    yield
    if (SAMPLES / "chat-schemas.json").exists():
        for exchange in exchanges:
            _validate(exchange)


def _validate(exchange):
    _validator("ChatRequest").validate(exchange.request.body)
    if exchange.completion and exchange.answer.body is None:
        _validator("ChatResult").validate(exchange.completion)
        for part in completions.chunks(exchange.completion, 0):
            for chunk in part:
                _validator("ChatStreamChunk").validate(chunk)


@functools.cache
def _validator(name):
    document = json.loads((SAMPLES / "chat-schemas.json").read_text())
    return Draft202012Validator(document | {"$ref": f"#/components/schemas/{name}"})
