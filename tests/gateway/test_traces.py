"""/v1/traces"""

import gzip
import json

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from etude.schema.limits import MAX_BODY_BYTES
from tests.support.scripted import scripted

JSON = {"content-type": "application/json"}
PROTOBUF = {"content-type": "application/x-protobuf"}
GZIP = {"content-encoding": "gzip"}


@pytest.fixture
def attempt(site):
    return site.attempt(scripted("Hi"))


def export(*spans):
    return {"resource_spans": [{"scope_spans": [{"spans": spans}]}]}


def in_json(**fields):
    span = {"name": "search", "spanId": "0a" * 8, "startTimeUnixNano": "1500000000"}
    span |= {"endTimeUnixNano": 2 * 10**9, **fields}
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}).encode()


def test_spans_in_protobuf_join_the_rollout_once_and_without_secrets(attempt):
    values = {
        "key": {"string_value": attempt.lease.key},
        "hits": {"int_value": 3},
        "scores": {"array_value": {"values": [{"double_value": 0.5}, {"bool_value": False}]}},
        "filter": {"kvlist_value": {"values": [{"key": "year", "value": {"int_value": 0}}]}},
    }
    times = {"start_time_unix_nano": 15 * 10**8, "end_time_unix_nano": 2 * 10**9}
    parent = {"span_id": b"\xfb" * 8, **times}
    child = {"name": "search", "span_id": b"\x0a" * 8, "parent_span_id": b"\xfb" * 8, **times}
    child["attributes"] = [{"key": key, "value": value} for key, value in values.items()]
    child["status"] = {"code": 2, "message": "down"}
    body = ExportTraceServiceRequest(**export(child, parent)).SerializeToString()
    assert attempt.post("traces", PROTOBUF, content=body).status_code == 200
    assert attempt.post("traces", PROTOBUF | GZIP, content=gzip.compress(body)).status_code == 200

    first, second = attempt.transcript.spans
    assert (first.name, first.started_at, first.ended_at) == ("search", 1.5, 2.0)
    assert (first.parent_id, second.span_id, second.parent_id) == ("fb" * 8, "fb" * 8, None)
    assert first.attributes == {
        "key": "[secret]",
        "hits": 3,
        "scores": [0.5, False],
        "filter": {"year": 0},
        "error": "down",
    }


def test_spans_in_json_join_the_rollout(attempt):
    attributes = [{"key": "cut", "value": {"stringValue": "owl \ud83e"}}]
    body = in_json(parentSpanId="FB" * 8, attributes=attributes, status={"code": 2, "message": ""})
    assert attempt.post("traces", JSON, content=body).json() == {}
    [span] = attempt.transcript.spans
    assert (span.span_id, span.parent_id, span.started_at) == ("0a" * 8, "fb" * 8, 1.5)
    assert span.attributes == {"cut": "owl ?", "error": "failed"}


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        (PROTOBUF, b"\xff\xff"),
        (PROTOBUF | GZIP, b"plain"),
        (JSON, b"[]"),
        (JSON, in_json(spanId="xyz")),
        (JSON, in_json(endTimeUnixNano=10**400)),
    ],
    ids=len,
)
def test_a_body_that_is_no_export_is_refused(attempt, headers, body):
    assert attempt.post("traces", headers, content=body).status_code == 400


def test_the_limit_on_size_holds_after_unpacking(attempt):
    body = gzip.compress(b" " * (MAX_BODY_BYTES + 1), 1)
    assert attempt.post("traces", JSON | GZIP, content=body).status_code == 413
