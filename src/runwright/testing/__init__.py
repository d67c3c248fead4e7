"""Stand-ins for paid services, for runwright's tests and for yours."""

from runwright.testing.answers import Answer, ChatRequest, listed_model
from runwright.testing.clock import Clock
from runwright.testing.model_server import ModelServer

__all__ = ["Answer", "ChatRequest", "Clock", "ModelServer", "listed_model"]
