"""Grammars, penalties and cuts on a real server. Only `make test-vllm` runs this."""

import json
from itertools import compress

import jsonschema
import pytest
import torch

from etude.config.components import SamplerSettings
from tests.engines.test_logit_controls import LORA, trainer_of
from tests.support.constrained import REQUESTS, TICKET, ask, calls_of, opened, samples_of
from tests.support.models import save_byte_model
from tests.support.reference import recorded_logprobs, stock_model


@torch.no_grad()
def test_vllm_samples_what_the_trainer_scores(real_vllm, tmp_path):
    base, checkpoint = tmp_path / "base", tmp_path / "checkpoint"
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "max_position_embeddings": 2048}
    save_byte_model("llama", base, **sizes)
    trainer = trainer_of(base, checkpoint)
    sampler = SamplerSettings.of(name="vllm", python=real_vllm)
    with opened(base, checkpoint, sampler=sampler, lora=LORA) as model:
        replies = ask(model, REQUESTS * 4)
    for request, reply in zip(REQUESTS * 4, replies, strict=True):
        if "response_format" in request:
            jsonschema.validate(json.loads(reply.message.content), TICKET)
    calls, plain = calls_of(replies), stock_model(base, checkpoint)
    scores = trainer.compute_logprobs(samples_of(calls))["logprobs"]
    for call, score in zip(calls, scores, strict=True):
        expected = recorded_logprobs(plain, model.chat.tokenizer, call)[0].tolist()
        assert call.logprobs == pytest.approx(expected, abs=1e-4)
        assert score == pytest.approx([*compress(call.logprobs, call.chosen)], abs=1e-4)
