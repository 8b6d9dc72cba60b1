"""One optimizer step of stock Transformers and PEFT, on padded rows."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from sides import Json, be_side
from transformers import AutoModelForCausalLM


def train(job: Json) -> Json:
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    adapter = Path(job["project"], "runs/v0/checkpoint/adapter")
    PeftModel.from_pretrained(model, adapter, is_trainable=True)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, rows = torch.optim.AdamW(trained, job["lr"], fused=True), job["episodes"]
    tokens = sum(end - start for row in rows for start, end in row["replies"])
    _backward(model, rows[:1], tokens)
    model.zero_grad()
    if job["rows"] == "calls":
        rows = [{"ids": e["ids"][: r[1]], "replies": [r]} for e in rows for r in e["replies"]]
    began = time.perf_counter()
    loss = sum(_backward(model, batch, tokens) for batch in _batches(rows, job["budget"]))
    norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    return {
        "seconds": time.perf_counter() - began,
        "loss": loss,
        "grad_norm": float(norm),
        "tokens": tokens,
        "threads": torch.get_num_threads(),
    }


def _batches(rows: list[Json], budget: int) -> Iterator[list[Json]]:
    """By length, which leaves the least padding."""
    rows = sorted(rows, key=lambda row: -len(row["ids"]))
    while rows:
        count = max(1, budget // len(rows[0]["ids"]))
        yield rows[:count]
        rows = rows[count:]


def _backward(model: Any, rows: list[Json], tokens: int) -> float:
    """Padding on the right needs no mask, and the head runs only where there is a loss."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(r["ids"]) for r in rows], batch_first=True)
    is_reply = torch.zeros_like(ids, dtype=torch.bool)
    for at, row in enumerate(rows):
        for start, end in row["replies"]:
            is_reply[at, start:end] = True
    hidden = model.base_model(input_ids=ids[:, :-1], use_cache=False).last_hidden_state
    logits = model.lm_head(hidden[is_reply[:, 1:]])
    loss = torch.nn.functional.cross_entropy(logits, ids[is_reply], reduction="sum") / tokens
    loss.backward()
    return float(loss.detach())


if __name__ == "__main__":
    be_side(train)
