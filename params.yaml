# Names pick presets from conf/, and sections override them. See Etude's docs/configuration.md.
# With a model preset for GPUs, delete the lines for sampler, trainer, collect and train.
seed: 0
task: calculator            # the agent and its tasks
model: smollm2-135m         # a preset, a hub id or a folder
start: base                 # base, champion, or a checkpoint's path
algorithm: grpo             # or rloo, ppo, sft, dpo, apo, baseline, or your own file.py:name
sampler: embedded
trainer: embedded
runners: local              # or processes, ray, external
paths: local                # or s3, gcs
data: {}                    # e.g. {path: my.jsonl, fields: {question: "{Body} {Question}", answer: "{Answer}"}}
collect: {tasks: 32, group_size: 8}
train: {lr: 3.0e-4, epochs: 1, minibatches: 8}
evaluate: {val_tasks: 100, samples: 1}   # the test takes 200 to 1,000 tasks, unless you set test_tasks
versions:                   # one line for each iteration; a line may override, e.g. train: {lr: 1.0e-4}
  v1: {from: v0}
  v2: {from: v1}
