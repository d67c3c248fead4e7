"""Makes OpenTelemetry spans, if the standard variables ask for them. Otherwise it loads nothing.

A span holds names, ids and numbers. Never give it an argument, a result, a URL or an error's text.
Work that is stored, or sent to another process, carries its place in a trace as a `traceparent`.
"""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from runwright.errors import Unavailable

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

Attributes = Mapping[str, str | int | float | list[str] | None]
"""An attribute that is None is left out."""
ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
PROTOCOL = "http/protobuf"

logger = logging.getLogger(__name__)
_tracer: Tracer | None = None


@dataclass(frozen=True)
class OpenSpan:
    """A span that has not ended. While tracing is off, its methods do nothing."""

    span: Span | None = None

    def set(self, attributes: Attributes) -> None:
        if self.span:
            self.span.set_attributes({k: v for k, v in attributes.items() if v is not None})

    def fail(self, error_type: str | None) -> None:
        """Marks the span as failed, unless `error_type` is None."""
        if self.span and error_type:
            from opentelemetry.trace import StatusCode

            self.span.set_attribute("error.type", error_type)
            self.span.set_status(StatusCode.ERROR)


NO_SPAN = OpenSpan()


def set_up(*, owns_process: bool) -> None:
    """Starts tracing if the variables ask for it. A fault in them is logged, and stops no work."""
    try:
        start(owns_process=owns_process)
    except Unavailable as error:
        logger.warning("%s", error)


def start(*, owns_process: bool) -> bool:
    """Starts tracing if the variables ask for it, and says whether it is on.

    With `owns_process`, the MCP SDK's spans are exported too. A program that uses the Python API
    keeps the global tracer provider for itself.
    """
    global _tracer
    if _tracer is None and _is_wanted():
        try:
            from runwright.tracing.export import new_tracer

            _tracer = new_tracer(is_global=owns_process)
        except ImportError:
            raise Unavailable(
                "No traces are sent: the OTEL_ variables ask for them, and runwright's extra "
                "`otel` is missing. Install `runwright[otel]`, or set OTEL_SDK_DISABLED=true."
            ) from None
        except ValueError as error:
            raise Unavailable(f"No traces are sent: an OTEL_ variable is bad. {error}") from None
    return _tracer is not None


@contextlib.contextmanager
def span(
    name: str,
    attributes: Attributes,
    kind: Literal["INTERNAL", "CLIENT", "SERVER", "PRODUCER", "CONSUMER"] = "INTERNAL",
) -> Iterator[OpenSpan]:
    """Records the block as a child of the current span. Of an error, it records only the class."""
    if _tracer is None:
        yield NO_SPAN
        return
    from opentelemetry.trace import SpanKind

    with _tracer.start_as_current_span(
        name, kind=SpanKind[kind], record_exception=False, set_status_on_exception=False
    ) as started:
        opened = OpenSpan(started)
        opened.set(attributes)
        try:
            yield opened
        except Exception as error:
            opened.fail(type(error).__name__)
            raise
        except BaseException:
            opened.set({"runwright.interrupted": True})
            raise


def annotate(attributes: Attributes) -> None:
    """Adds attributes to the current span."""
    if _tracer:
        from opentelemetry.trace import get_current_span

        OpenSpan(get_current_span()).set(attributes)


def current() -> str | None:
    """Returns the current span's `traceparent`, or None if there is no span."""
    if _tracer is None:
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent")


@contextlib.contextmanager
def under(traceparent: str | None) -> Iterator[None]:
    """Makes the block's spans children of one that `current` has named, in any process."""
    if _tracer is None or traceparent is None:
        yield
        return
    from opentelemetry import context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    token = context.attach(TraceContextTextMapPropagator().extract({"traceparent": traceparent}))
    try:
        yield
    finally:
        context.detach(token)


def _is_wanted() -> bool:
    """Says whether the variables ask for traces. Raises if we can't send them as they ask."""
    default = "otlp" if _first_set(*ENDPOINT_VARIABLES) else "none"
    exporters = _first_set("OTEL_TRACES_EXPORTER") or default
    if exporters == "none" or _first_set("OTEL_SDK_DISABLED") == "true":
        return False
    if exporters != "otlp" or _first_set(*PROTOCOL_VARIABLES) not in ("", PROTOCOL):
        raise Unavailable(
            "No traces are sent: runwright exports only OTLP over HTTP, usually to port 4318. Set "
            f"OTEL_TRACES_EXPORTER=otlp and {PROTOCOL_VARIABLES[0]}={PROTOCOL}."
        )
    return True


def _first_set(*variables: str) -> str:
    return next(filter(None, (os.getenv(name, "").strip().lower() for name in variables)), "")
