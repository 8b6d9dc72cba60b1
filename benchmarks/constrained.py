"""A label sampled under its schema, against free sampling: python benchmarks/constrained.py

Both sides read the same prompts. The free side draws as many tokens as the constrained reply had,
each with a pass of the model, as a model that had learned the format would. Each measurement has a
new sampler, so no question is cached.
"""

import asyncio
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from etude.chat.template import ChatTemplate
from etude.config.components import SamplerSettings
from etude.config.settings import ModelSettings
from etude.engines.embedded.sampler import EmbeddedSampler
from etude.engines.embedded.weights import load_weights
from etude.engines.token_model import TokenModel
from etude.schema.messages import Message
from etude.schema.queries import Query
from etude.schema.sampling import Decoding

MODEL = ModelSettings(path="HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
INTENTS = ["card_arrival", "exchange_rate", "top_up_failed", "request_refund", "change_pin"]
SCHEMA = {"type": "object", "properties": {"intent": {"enum": INTENTS}}, "required": ["intent"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "Route", "schema": SCHEMA}}
REPEATS = 3


def measure(weights, chat, stop_ids, queries):
    """The seconds that these take together, after one call that has the system prompt cached."""
    sampler = EmbeddedSampler(weights, SamplerSettings.of(), MODEL.max_model_len, stop_ids)
    model = TokenModel(MODEL, "", chat, sampler, Decoding(1.0, 1.0, 64))

    async def ask(some):
        return await asyncio.gather(*(model.begin(q, n, None).reply for n, q in enumerate(some)))

    first = asyncio.run(ask(queries[:1]))
    began = time.perf_counter()
    replies = asyncio.run(ask(queries[1:]))
    seconds = time.perf_counter() - began
    sampler.close()
    return seconds, first + replies


if __name__ == "__main__":
    loaded = load_weights(MODEL, Path())
    weights, chat = loaded.for_sampling(), ChatTemplate(loaded.folder)
    for questions, group in [(1, 1), (32, 1), (32, 8)]:
        texts = [
            f"I paid {n} euros. Where is my money?" for n in range(questions) for _ in range(group)
        ]
        asked = [Query([Message.of("user", t)], response_format=FORMAT) for t in ["Hi", *texts]]
        times = []
        for _ in range(REPEATS):
            bound, replies = measure(weights, chat, {chat.tokenizer.eos_token_id}, asked)
            same = Query(temperature=0)  # so that a group shares its tokens, as labels do
            free = [
                replace(same, prompt=r.prompt_ids, max_tokens=r.completion_tokens) for r in replies
            ]
            times.append((bound, measure(weights, chat, (), free)[0]))
        bound, unbound = map(median, zip(*times, strict=True))
        print(f"{questions} questions x {group}: constrained {bound:.2f} s, free {unbound:.2f} s")
