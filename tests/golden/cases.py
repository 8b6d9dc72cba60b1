"""The golden runs, as arguments of `etude.tune`.

They use only what the manual documents, so that any two trees of the source can be compared.
"""

from pathlib import Path

import etude
from tests.golden import agents, models


def tasks(split, count):
    return [{"question": f"{split} {number}"} for number in range(count)]


def pairs(split, count):
    return [
        {"prompt": f"{split} {number}", "chosen": "7", "rejected": ("8", "ab", "b a")[number % 3]}
        for number in range(count)
    ]


def conversations(split, count):
    """Each has a tool call with reasoning, and a turn that is only context."""
    call = {"id": "c", "type": "function", "function": {"name": "walk", "arguments": {"steps": 2}}}
    turns = [
        {"role": "assistant", "content": "8", "weight": 0},
        agents.user("again"),
        {"role": "assistant", "reasoning_content": "far", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "at 2"},
        {"role": "assistant", "content": "7"},
    ]
    return [
        {"messages": [agents.user(f"{split} {number}"), *turns], "tools": [agents.WALK]}
        for number in range(count)
    ]


_SETTINGS = {
    "runners": {"concurrency": 1},
    "sampler": {"cache_mb": 4},
    "collect": {"tasks": 3, "group_size": 4, "max_tokens": 3},
    "train": {"lr": 0.01, "minibatches": 2},
    "evaluate": {"max_tokens": 3},
}
_PROMPT = {"prompt": etude.PromptTemplate("say {question}")}
_TWO_ROUNDS = {"steps": 2, "save_every": 2}

CASES = {
    "grpo": {"steps": 2, "test_tasks": 10, "config": {"train": {"epochs": 3, "lr": 0.03}}},
    "rloo": {
        "agent": agents.answer_or_fail,
        "algorithm": {"preset": "rloo", "weighting": "rollout"},
        "config": {"collect": {"temperature": 1.5, "top_p": 0.9}},
    },
    "kl_and_cap": {
        "algorithm": {"kl": 0.2, "entropy": 0.05, "importance_cap": 2, "advantage": "grpo_no_std"},
        "config": {"train": {"warmup_steps": 2, "weight_decay": 0.1}},
        **_TWO_ROUNDS,
    },
    "groups_with_signal": {
        "agent": agents.answer_exactly,
        "algorithm": {"groups_with_signal": 3, "max_draws": 6},
        "config": {"collect": {"group_size": 2}},
    },
    "own_advantage_and_loss": {
        "algorithm": {"advantage": agents.rank, "loss": agents.reinforce, "kl": 0.1}
    },
    "full_weights": {"config": {"model": {"lora": None}, "train": {"lr": 0.002}}},
    "tools": {"agent": agents.walk, "model": "caller", "algorithm": {"weighting": "call"}},
    "tools_as_text": {
        "agent": agents.walk,
        "model": "untooled",
        "config": {"collect": {"tasks": 2}},
    },
    "gigpo": {"agent": agents.converse, "algorithm": "gigpo"},
    # v1 has no tips to show yet, v2 keeps its tips, and v3 is trained without them.
    "empo2": {
        "agent": agents.converse,
        "algorithm": {
            "preset": "empo2",
            "embedder": "models/talker",
            "tips_share": 1,
            "off_policy_share": 0.5,
            "tips_shown": 2,
            "memory_size": 12,
            "novelty_weight": 0.1,
        },
        "steps": 3,
        "evaluate_every": 3,
        "config": {"collect": {"tasks": 2, "group_size": 3}},
    },
    "ppo": {
        "agent": agents.converse,
        "algorithm": {"preset": "ppo", "gamma": 0.9},
        "config": {"collect": {"group_size": 2}},
        **_TWO_ROUNDS,
    },
    "sft": {"algorithm": "sft"},
    "sft_file": {"agent": None, "rows": conversations, "model": "caller", "algorithm": "sft"},
    "sft_expert": {
        "agent": agents.converse,
        "algorithm": {"preset": "sft", "teacher": "expert"},
        "config": {"collect": {"group_size": 1}},
    },
    "sft_teacher": {
        "agent": agents.walk,
        "model": "caller",
        "algorithm": {"preset": "sft", "teacher": "big"},
        "config": {"collect": {"group_size": 1}},
    },
    "dpo": {"algorithm": "dpo", "config": {"train": {"epochs": 2}}},
    "dpo_file": {"agent": None, "rows": pairs, "algorithm": {"preset": "dpo", "batch_size": 4}},
    "apo": {
        "agent": agents.prompted,
        "resources": _PROMPT,
        "algorithm": {
            "preset": "apo",
            "critic": "big",
            "beam": 1,
            "branch": 3,
            "rounds": 2,
            "critique_rollouts": 1,
            "held_out_tasks": 2,
        },
    },
    "custom": {
        "agent": agents.prompted,
        "resources": _PROMPT,
        "algorithm": {
            "preset": "custom",
            "function": agents.best_ending,
            "held_out_tasks": 2,
            "options": {"endings": ["!!", "!"]},
        },
        "test_tasks": 12,
    },
    "baseline": {"algorithm": "baseline"},
}


def run(name):
    """Runs a case in the current folder, and returns the folder of its results."""
    case = {"agent": agents.answer, "model": "talker", "steps": 1} | CASES[name]
    rows, own = case.pop("rows", tasks), case.pop("config", {})
    sizes = {"train": 12, "val": 2, "test": case.pop("test_tasks", 2)}
    splits = {split: rows(split, count) for split, count in sizes.items()}
    config = {key: _SETTINGS.get(key, {}) | own.get(key, {}) for key in _SETTINGS | own}
    if not Path("models", case["model"]).exists():
        models.save_preset(case["model"])
    with models.scripted_endpoint() as big:
        if "big" in str(case.get("algorithm")):
            case["auxiliary_models"] = {"big": big}
        # A project of its own, since a project's experiments share their tries.
        return etude.tune(**case, **splits, config=config, project=name, monitor="none").folder
