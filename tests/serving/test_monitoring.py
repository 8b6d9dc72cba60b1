"""The request log and /metrics."""

from prometheus_client.parser import text_string_to_metric_families


def test_each_request_is_counted_and_logged_with_none_of_its_text(serve, capfd):
    server = serve(token="the-t0ken-123")
    reply = server.chat("private", user="private")
    server.rate(id=reply.id, comment="private")
    server.rate(id="private", score=1)
    server.http.get("/v1/models/private")
    server.http.request("SEARCH", "/private%1b[2J?key=private")
    families = text_string_to_metric_families(text := server.http.get("/metrics").text)
    found = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    expected = {
        ("etude_requests_total", "/v1/chat/completions", "200"): 1,
        ("etude_requests_total", "/v1/feedback", "404"): 1,
        ("etude_requests_total", "other", "404"): 1,
        ("etude_request_seconds_count", "/v1/feedback"): 2,
        ("etude_tokens_total", "prompt"): reply.usage.prompt_tokens,
        ("etude_tokens_total", "completion"): reply.usage.completion_tokens,
        ("etude_feedback_total",): 1,
        ("etude_recorded_calls_total",): 1,
        ("etude_recording",): 1,
        ("etude_version_info", "base"): 1,
    }
    assert {name: found[name] for name in expected} == expected
    server.stop()
    lines = (logged := capfd.readouterr().out).splitlines()
    tokens = f"tokens={reply.usage.prompt_tokens}+{reply.usage.completion_tokens}"
    assert f" POST /v1/chat/completions 200 id={reply.id} version=base {tokens} " in lines[0]
    assert [line.split()[3] for line in lines] == ["200", "200", "404", "200", "404"]
    assert not any(word in logged + text for word in ("private", "t0ken", "\x1b"))
