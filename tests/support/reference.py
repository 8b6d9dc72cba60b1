"""The plain computation, one call at a time, with stock Transformers and PEFT and none of Etude."""

from collections import Counter
from functools import cache

import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from peft import PeftModel
from transformers import (
    AutoModelForCausalLM,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)


def stock_model(base, checkpoint=None, **options):
    full = checkpoint and (checkpoint / "model").exists()
    source = checkpoint / "model" if full else base
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **options)
    if checkpoint and (checkpoint / "adapter").exists():
        model = PeftModel.from_pretrained(model, checkpoint / "adapter", is_trainable=True)
    return model.eval()


def reply_logits(model, prompt, reply):
    ids = torch.tensor([[*prompt, *reply]], device=model.device)
    return model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1]


def reply_logprobs(model, prompt, reply, temperature=1.0, top_p=1.0):
    logits = reply_logits(model, prompt, reply) / temperature
    if top_p < 1:
        logits = TopPLogitsWarper(top_p)(None, logits)
    return logits.log_softmax(-1)[range(len(reply)), list(reply)]


def recorded_logprobs(model, tokenizer, call):
    """A call's log-probabilities under all that it recorded, one token at a time.

    The masks are from llguidance's own helpers, and the rest from Transformers' processors or
    OpenAI's formula. Also gives each token's entropy before any cut.
    """
    sampling, prompt, reply = call.sampling, call.prompt_ids, call.completion_ids
    width = model.config.vocab_size
    matcher = "grammar" in sampling and LLMatcher(
        _for_grammars(tokenizer, width), sampling["grammar"]
    )
    cuts = [
        MinPLogitsWarper(sampling.get("min_p", 0.0)),
        TopKLogitsWarper(sampling.get("top_k", width)),
        TopPLogitsWarper(sampling["top_p"]),
    ]
    logprobs, entropies = [], []
    for at, row in enumerate(reply_logits(model, prompt, reply)):
        shift = torch.zeros(width)
        for token, bias in sampling.get("logit_bias", {}).items():
            shift[int(token)] = bias
        repetition = RepetitionPenaltyLogitsProcessor(sampling.get("repetition_penalty", 1.0))
        # Each once, or its gradient would count as often as it was seen.
        row = repetition(torch.tensor([[*{*prompt, *reply[:at]}]]), (row + shift)[None])
        shift = torch.zeros(width)
        for token, count in Counter(reply[:at]).items():
            shift[token] -= count * sampling.get("frequency_penalty", 0)
            shift[token] -= sampling.get("presence_penalty", 0)
        if matcher:
            shift[[not allowed for allowed in matcher.compute_logit_bias()[:width]]] = -torch.inf
            assert matcher.consume_token(reply[at])
        row = (row + shift) / call.temperature
        possible = row[row.isfinite()]
        entropies.append(torch.distributions.Categorical(logits=possible).entropy())
        for cut in cuts:
            row = cut(None, row)
        logprobs.append(row.log_softmax(-1)[0, reply[at]])
    return torch.stack(logprobs), torch.stack(entropies)


_for_grammars = cache(from_tokenizer)


def grpo_loss(model, base, calls, *, kl=0.0, entropy=0.0):
    """`calls` holds (call, advantage) pairs; the loss is the mean over all their sampled tokens."""
    terms = []
    for call, advantage in calls:
        sequence = (call.prompt_ids, call.completion_ids)
        settings = (call.temperature, call.sampling["top_p"])
        new = reply_logprobs(model, *sequence, *settings)
        ratio = torch.exp(new - new.new_tensor(call.logprobs))
        limited = ratio.clamp(max=1.3) if advantage > 0 else ratio.clamp(min=0.8)
        term = -advantage * limited
        if entropy:
            logits = reply_logits(model, *sequence) / call.temperature
            term = term - entropy * torch.distributions.Categorical(logits=logits).entropy()
        if kl:
            with torch.no_grad():
                old = reply_logprobs(base, *sequence, *settings)
            term = term + kl * (torch.exp(old - new) - (old - new) - 1)
        terms.append(term)
    return torch.cat(terms).mean()
