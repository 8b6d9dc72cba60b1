"""A version's test reward, from greedy replies of stock Transformers."""

from pathlib import Path
from statistics import fmean
from typing import Any

import rewards
import torch
from peft import PeftModel
from sides import Json, be_side
from transformers import AutoModelForCausalLM, AutoTokenizer

ROWS = 8


def greedy_reward(model: Any, tokenizer: Any, job: Json) -> float:
    tasks, scores = job["test_tasks"], []
    for at in range(0, len(tasks), ROWS):
        batch = tasks[at : at + ROWS]
        rows = {"input_ids": [task["ids"] for task in batch]}
        rows = tokenizer.pad(rows, padding_side="left", return_tensors="pt")
        made = model.generate(**rows, do_sample=False, max_new_tokens=job["max_tokens"])
        replies = tokenizer.batch_decode(
            made[:, rows.input_ids.shape[1] :], skip_special_tokens=True
        )
        scores += [rewards.short(r, t["answer"]) for r, t in zip(replies, batch, strict=True)]
    return fmean(scores)


def score(job: Json) -> Json:
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    adapter = Path(job["project"], "runs", job["version"], "checkpoint/adapter")
    model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    return {"reward": greedy_reward(model, AutoTokenizer.from_pretrained(job["model"]), job)}


if __name__ == "__main__":
    be_side(score)
