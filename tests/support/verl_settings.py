"""Settings as people write them for verl."""

USUAL = """\
verl:
  algorithm: {adv_estimator: grpo, use_kl_in_reward: false}
  data: {train_batch_size: 24, max_prompt_length: 400, max_response_length: 100, truncation: error}
  actor_rollout_ref:
    rollout:
      n: 4
      tensor_model_parallel_size: 2
      gpu_memory_utilization: 0.6
      log_prob_micro_batch_size_per_gpu: 4
      multi_turn: {format: llama3_json}
      engine_kwargs: {vllm: {enable_auto_tool_choice: true}}
    actor:
      optim: {lr: 1e-6}
      ppo_mini_batch_size: 8
      ppo_micro_batch_size_per_gpu: 4
      clip_ratio_low: 0.1
      clip_ratio_high: 0.4
      use_kl_loss: true
      kl_loss_coef: 0.02
      entropy_coeff: 0.003
      fsdp_config: {param_offload: true, optimizer_offload: true, reshard_after_forward: false}
    ref:
      log_prob_micro_batch_size_per_gpu: 8
      fsdp_config: {param_offload: true}
    model: {lora_rank: 0, use_remove_padding: false, enable_gradient_checkpointing: false}
  trainer:
    n_gpus_per_node: 4
    nnodes: 1
    total_epochs: 2
    save_freq: 64
    test_freq: 32
    val_before_train: true
    critic_warmup: 0
    logger: [console, wandb]
"""
