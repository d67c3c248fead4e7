"""Sends spans over OTLP, without the error texts that libraries put in them. It needs `otel`."""

import logging
import os
from collections.abc import Sequence

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult

from runwright import __version__

NAME = "runwright"
KNOWN_SCOPES = (NAME, "mcp-python-sdk")
"""The libraries whose attributes are known to hold no user's data."""
LONGEST_TEXT = 200
TIMEOUT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "OTEL_EXPORTER_OTLP_TIMEOUT")
TIMEOUT_SECONDS = 2
"""Shorter than the standard's 10 s, since each command waits for its last spans when it exits."""


class _ScrubbingExporter(OTLPSpanExporter):
    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return super().export([_scrubbed(span) for span in spans if _is_known(span)])


def new_tracer(*, is_global: bool) -> trace.Tracer:
    """Builds a tracer from the standard variables. Its spans are sent by a thread, and at exit."""
    logging.getLogger("opentelemetry.util.re").addFilter(_without_header)
    ours = Resource.create({"service.name": NAME, "service.version": __version__})
    provider = TracerProvider(
        resource=ours.merge(OTELResourceDetector().detect()),
        span_limits=SpanLimits(max_span_attribute_length=LONGEST_TEXT),
    )
    timeout = None if any(map(os.getenv, TIMEOUT_VARIABLES)) else TIMEOUT_SECONDS
    provider.add_span_processor(BatchSpanProcessor(_ScrubbingExporter(timeout=timeout)))
    if is_global:
        trace.set_tracer_provider(provider)
    return provider.get_tracer(NAME, __version__)


def _without_header(record: logging.LogRecord) -> bool:
    """Rewords the SDK's warning about a mistyped header, since it quotes the header's key."""
    record.msg = "A header in OTEL_EXPORTER_OTLP_HEADERS is not sent. Write it as NAME=VALUE."
    record.args = ()
    return True


def _is_known(span: ReadableSpan) -> bool:
    return (
        span.instrumentation_scope is not None and span.instrumentation_scope.name in KNOWN_SCOPES
    )


def _scrubbed(span: ReadableSpan) -> ReadableSpan:
    """Copies a span without its events and its status's text, where the SDK records errors."""
    return ReadableSpan(
        span.name[:LONGEST_TEXT],
        span.context,
        span.parent,
        span.resource,
        span.attributes,
        kind=span.kind,
        status=trace.Status(span.status.status_code),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )
