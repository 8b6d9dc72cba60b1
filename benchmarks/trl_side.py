"""TRL's GRPOTrainer on the work in a JSON file. Runs in TRL's own environment."""

import json
import re
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

MICRO_BATCH = 8
# The same calculator, loaded by path since Etude is not installed here.
calculate = runpy.run_path(str(Path(__file__).parents[1] / "src/etude/agents/arithmetic.py"))[
    "calculate"
]


def is_right(reply: str, answer: int) -> bool:
    call = re.fullmatch(r"calc\((.*)\)", reply.strip())
    try:
        return call is not None and calculate(call[1]) == answer
    except ValueError:
        return False


def main(work_file: Path, result_file: Path, steps: int) -> None:
    work = json.loads(work_file.read_text())
    rewards: list[float] = []
    lengths: list[int] = []

    def reward(
        completions: list[Any], completion_ids: list[Any], answer: list[int], **_: Any
    ) -> list[float]:
        scores = [
            float(is_right(c[0]["content"], a)) for c, a in zip(completions, answer, strict=True)
        ]
        rewards.extend(scores)
        lengths.extend(map(len, completion_ids))
        return scores

    per_step = len(work["tasks"]) * work["group_size"] // work["steps"]
    config = GRPOConfig(
        output_dir=str(result_file.parent / "trl"),
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=per_step // MICRO_BATCH,
        num_generations=work["group_size"],
        max_completion_length=work["max_tokens"],
        max_steps=steps,
        learning_rate=work["lr"],
        lr_scheduler_type="constant",
        beta=0.0,
        epsilon=0.2,
        epsilon_high=0.3,
        report_to=[],
        save_strategy="no",
    )
    began = time.perf_counter()
    trainer = GRPOTrainer(
        model=work["model"],
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list(work["tasks"]),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    )
    trainer.train()
    result = {
        "name": f"TRL {trl.__version__}",
        "seconds": time.perf_counter() - began,
        "steps": trainer.state.global_step,
        "threads": torch.get_num_threads(),
        "rewards": rewards,
        "lengths": lengths,
    }
    result_file.write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
