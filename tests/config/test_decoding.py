"""What a saved plan remembers of `collect` and `evaluate`."""

import json

from etude.config.sampling import CollectSettings


def test_a_dump_keeps_references_and_what_was_left_open(composed, monkeypatch):
    monkeypatch.setenv("WHO", "planner-of-the-environment")
    params = "collect: {top_p: 0.5, max_tokens: null, trained_agents: '${oc.env:WHO}'}\n"
    saved = json.dumps(composed(params).settings.collect.model_dump())
    assert "planner" not in saved
    read = CollectSettings.model_validate(json.loads(saved))
    assert read.trained_agents == "planner-of-the-environment"
    assert read.left_open == ["temperature", "max_tokens"]
