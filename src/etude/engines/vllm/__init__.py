"""Samples with vLLM servers, which Etude starts or attaches to. Nothing here imports vLLM."""
