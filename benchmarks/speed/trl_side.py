"""TRL's GRPOTrainer, in its own environment."""

import time
from typing import Any

import rewards
import torch
import trl
from datasets import Dataset
from greedy_side import greedy_reward
from peft import LoraConfig
from sides import Json, be_side
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


def train(job: Json) -> Json:
    reward_of, lengths = getattr(rewards, job["work"]), []

    def reward(completions: list[Any], completion_ids: list[Any], answer: list[Any], **_: Any):
        lengths.extend(map(len, completion_ids))
        return [reward_of(c[0]["content"], a) for c, a in zip(completions, answer, strict=True)]

    config = GRPOConfig(
        output_dir="trl",
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=job["rows"],
        gradient_accumulation_steps=job["tasks_per_step"] * job["group_size"] // job["rows"],
        num_generations=job["group_size"],
        max_completion_length=job["max_tokens"],
        max_steps=job.get("steps") or len(job["tasks"]) // job["tasks_per_step"],
        shuffle_dataset=False,
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        beta=0.0,
        epsilon=0.2,
        epsilon_high=0.3,
        report_to=[],
        save_strategy="no",
        generation_batch_size=job["group_size"] * len(job["tasks"]) if job["at_once"] else None,
        use_transformers_continuous_batching=job["continuous"],
        # Pages this small let a group share most of its prompt.
        transformers_continuous_batching_config={
            "page_size": 32,
            "num_blocks": 512,
            "max_batch_tokens": 512,
        },
    )
    began = time.perf_counter()
    trainer = GRPOTrainer(
        model=job["model"],
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list(job["tasks"]).remove_columns("ids"),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    )
    if "goal" in job:
        trainer.add_callback(tests := Tests(job))
    trainer.train()
    return {
        "name": f"TRL {trl.__version__}",
        "seconds": time.perf_counter() - began,
        "steps": trainer.state.global_step,
        "threads": torch.get_num_threads(),
        "prompt_tokens": trainer.state.num_input_tokens_seen - sum(lengths),
        "lengths": lengths,
        "tests": tests.results if "goal" in job else [],
    }


class Tests(TrainerCallback):
    """Scores the greedy replies now and then, off the clock, and stops at the goal."""

    def __init__(self, job: Json) -> None:
        self._job, self._paused = job, 0.0
        self.results: list[Json] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if state.global_step % self._job["test_every"]:
            return
        began = time.time()
        score = greedy_reward(parts["model"], parts["processing_class"], self._job)
        seconds = began - self._job["started_at"] - self._paused
        self.results.append({"steps": state.global_step, "seconds": seconds, "reward": score})
        control.should_training_stop |= score >= self._job["goal"]
        self._paused += time.time() - began


if __name__ == "__main__":
    be_side(train)
