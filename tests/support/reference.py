"""The plain computation, one call at a time, with stock Transformers and PEFT and none of Etude."""

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, TopPLogitsWarper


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
