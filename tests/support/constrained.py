"""Calls with grammars and logit controls, sampled for real, and what they should be scored as."""

import asyncio
from contextlib import contextmanager

import torch

from etude.algorithms.base import TrainingSignal
from etude.config.components import SamplerSettings
from etude.config.settings import ModelSettings
from etude.engines.registry import sampler_of
from etude.engines.token_model import TokenModel
from etude.gateway.apis.base import parse
from etude.gateway.apis.chat import ChatRequest
from etude.schema.sampling import Decoding
from etude.training.samples import merge_calls
from tests.support.calls import HELLO, TOOLS
from tests.support.records import make_call, make_rollout
from tests.support.reference import recorded_logprobs

TICKET = {
    "type": "object",
    "properties": {
        "intent": {"enum": ["card_arrival", "card_lost", "refund"]},
        "note": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["intent", "note"],
}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


REQUESTS = [
    with_schema(TICKET),
    with_schema(TICKET) | {"temperature": 0.7, "top_p": 0.9, "top_k": 20},
    with_schema(TICKET) | {"frequency_penalty": 0.8, "logit_bias": {"70": 3}},
    {"tools": TOOLS, "tool_choice": "required", "min_p": 0.05},
    {"presence_penalty": 1.5, "frequency_penalty": -1.0, "top_k": 3, "max_tokens": 12},
    {"repetition_penalty": 1.6, "logit_bias": {"9": 5, "300": -100}, "max_tokens": 12},
    {"min_p": 0.3, "top_p": 0.8, "temperature": 1.4, "max_tokens": 12},
    {"max_tokens": 12},
]
ONLY_MASKS = [REQUESTS[0], {"tools": TOOLS, "tool_choice": "required"}, REQUESTS[-1]]


@contextmanager
def opened(folder, checkpoint=None, max_tokens=80, sampler=None, **settings):
    model = ModelSettings(path=str(folder), device="cpu", max_model_len=2048, **settings)
    sampler, defaults = sampler or SamplerSettings.of(cache_mb=16), Decoding(1.0, 1.0, max_tokens)
    with sampler_of(sampler, folder).engine(model, persistent=False) as engine:
        yield TokenModel(model, "", *engine.load(checkpoint), defaults)


def ask(model, requests):
    """The replies to chat requests, which are sampled together, each with a seed of its own."""

    async def together():
        queries = [parse(ChatRequest, {"messages": HELLO} | r).queries()[0] for r in requests]
        return await asyncio.gather(*(model.begin(q, n, None).reply for n, q in enumerate(queries)))

    return asyncio.run(together())


def calls_of(replies):
    return [
        make_call(
            str(number),
            0,
            reply.prompt_ids,
            reply.completion_ids,
            logprobs=reply.logprobs,
            forced=reply.forced,
            sampling=reply.sampling,
            temperature=reply.sampling["temperature"],
        )
        for number, reply in enumerate(replies)
    ]


def advantage_of(call):
    return 1.0 - int(call.rollout_id) % 3 * 0.9


def samples_of(calls):
    return [
        sample
        for call in calls
        for sample in merge_calls(
            make_rollout(call.rollout_id), [call], TrainingSignal(advantage_of(call))
        )
    ]


def reference_gradients(plain, tokenizer, calls, entropy=0.0):
    """Of the policy gradient's first step, over the tokens that the model chose."""
    terms = []
    for call in calls:
        logprobs, entropies = recorded_logprobs(plain, tokenizer, call)
        ratio = (logprobs - logprobs.detach()).exp()
        terms.append((-advantage_of(call) * ratio - entropy * entropies)[call.chosen])
    torch.cat(terms).mean().backward()
    trained = ((name, p) for name, p in plain.named_parameters() if p.requires_grad)
    return {name.removeprefix("base_model.model."): p.grad for name, p in trained}
