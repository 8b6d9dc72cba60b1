"""Stand-ins for the environments of verl and vLLM: this Python, with one more empty package."""

import sys

VERL_CONFIG = """\
actor_rollout_ref:
  actor:
    _target_: verl.workers.config.FSDPActorConfig
    clip_ratio_c: 3.0
    optim: {lr: 1.0e-06}
    fsdp_config: {reshard_after_forward: true}
  rollout: {n: 1, engine_kwargs: {vllm: {}}}
trainer: {nnodes: 1, save_freq: -1}
"""


def python_with(package, folder, version="0.9.1", requires=()):
    site = folder / package
    (site / package / "trainer/config").mkdir(parents=True)
    (site / package / "__init__.py").write_text("raise ImportError('never to be imported')")
    (site / package / "trainer/config/_generated_ppo_trainer.yaml").write_text(VERL_CONFIG)
    (info := site / f"{package}-{version}.dist-info").mkdir()
    fields = [f"Name: {package}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    (info / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *fields, ""]))
    python = site / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{site}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    return str(python)
