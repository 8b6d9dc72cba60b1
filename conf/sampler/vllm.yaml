# Give base_url to attach to a running server. See docs/vllm.md.
name: vllm
replicas: 1
tensor_parallel: 1
gpu_memory_utilization: 0.85
