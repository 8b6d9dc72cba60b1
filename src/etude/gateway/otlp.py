"""Spans as OpenTelemetry's exporters send them over HTTP, from an agent in any language."""

import base64
import json
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

from etude.schema.limits import MAX_BODY_BYTES, MAX_SPANS, TOO_DEEP, nests_too_deeply
from etude.schema.records import Json, Span
from etude.store.types import make_span
from etude.utils.http import ApiError

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)


def read_spans(body: bytes, is_json: bool, is_packed: bool) -> list[Span]:
    from google.protobuf.json_format import MessageToDict
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    try:
        body = _unpacked(body) if is_packed else body
        if is_json:
            # An exporter that cuts a long text may leave half a character, which Parquet refuses.
            whole = json.dumps(json.loads(body), ensure_ascii=False).encode(errors="replace")
            content = json.loads(whole)
        else:
            content = MessageToDict(ExportTraceServiceRequest.FromString(body))
        # One too many is enough for the store to refuse them.
        spans = list(islice(_spans(content, ids_are_hex=is_json), MAX_SPANS + 1))
    except (DecodeError, zlib.error, *_MALFORMED):
        message = "The body is not an OTLP export of traces, plain or in gzip."
        raise ApiError(400, "invalid_value", message) from None
    if nests_too_deeply([span.attributes for span in spans]):
        raise ApiError(400, "invalid_value", f"In a span, {TOO_DEEP}.")
    return spans


def _unpacked(body: bytes) -> bytes:
    plain = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(body, MAX_BODY_BYTES + 1)
    if len(plain) > MAX_BODY_BYTES:
        message = f"The limit is {MAX_BODY_BYTES // 2**20} MiB, unpacked."
        raise ApiError(413, "request_too_large", message)
    return plain


def _spans(content: Json, ids_are_hex: bool) -> Iterator[Span]:
    def read_id(text: str) -> str:
        return (bytes.fromhex(text) if ids_are_hex else base64.b64decode(text)).hex()

    for source in content.get("resourceSpans", []):
        for scope in source.get("scopeSpans", []):
            for span in scope.get("spans", []):
                status = span.get("status", {})
                has_failed = status.get("code") in (2, "STATUS_CODE_ERROR")
                yield make_span(
                    str(span.get("name", "")),
                    read_attributes(span.get("attributes", [])),
                    (int(span["startTimeUnixNano"]), int(span["endTimeUnixNano"])),
                    read_id(span["spanId"]),
                    read_id(span.get("parentSpanId") or "") or None,
                    error=status.get("message") or "failed" if has_failed else None,
                )


def read_attributes(pairs: list[Json]) -> Json:
    return {str(pair["key"]): _value(pair.get("value", {})) for pair in pairs}


def _value(tagged: Json) -> Any:
    match next(iter(tagged.items()), (None, None)):
        case "intValue", value:
            return int(value)
        case "arrayValue", value:
            return [_value(item) for item in value.get("values", [])]
        case "kvlistValue", value:
            return read_attributes(value.get("values", []))
        case _, value:
            return value
