"""Reads a model's shape from its configuration, without its weights."""

from pathlib import Path
from typing import Any

from etude.config.settings import ModelSettings
from etude.engines.embedded.llama import FUSED_MODELS
from etude.engines.embedded.weights import meta_weights, with_new_adapter
from etude.engines.sizing import LayerShape, ModelShape


def read_shape(model: ModelSettings, folder: Path) -> ModelShape:
    weights = meta_weights(model, folder)
    network, config = weights.model, weights.model.config.get_text_config()
    parameters = sum(parameter.numel() for parameter in network.parameters())
    ends = {network.get_input_embeddings().weight, network.get_output_embeddings().weight}
    trainable = (with_new_adapter(weights, seed=0) if model.lora else weights).trainable()
    return ModelShape(
        parameters=parameters,
        in_layers=parameters - sum(weight.numel() for weight in ends),
        trainable=sum(parameter.numel() for parameter in trainable.values()),
        layers=config.num_hidden_layers,
        layer=layer_shape(config),
        vocabulary=config.vocab_size,
    )


def layer_shape(config: Any) -> LayerShape:
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or hidden // heads
    intermediate = getattr(config, "intermediate_size", None)
    return LayerShape(
        hidden=hidden,
        intermediate=intermediate if isinstance(intermediate, int) else 4 * hidden,
        queries=heads * head_size,
        keys=(getattr(config, "num_key_value_heads", None) or heads) * head_size,
        is_fused=config.model_type in FUSED_MODELS,
    )
