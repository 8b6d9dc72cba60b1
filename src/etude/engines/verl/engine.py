"""verl's FSDP2 engine, set up from Etude's settings."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
from verl.trainer.config import CheckpointConfig
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

from etude.engines.verl.job import VerlJob
from etude.schema.errors import Unloadable, Unsupported
from etude.schema.version import ADAPTER_FOLDER, MODEL_FOLDER


class FsdpEngine(FSDPEngineWithLMHead):  # type: ignore[misc]
    """verl's engine, changed to hand the loss the logits before each sampled token.

    verl's own log-probabilities allow one temperature for a row and no top-p.
    """

    def prepare_model_inputs(self, micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs, _ = super().prepare_model_inputs(micro_batch)
        is_sampled = micro_batch["loss_mask"]
        if inputs["attention_mask"] is None:
            wanted = is_sampled.values().nonzero()[:, 0] - 1
            return inputs | {"logits_to_keep": wanted}, {"wanted": (0, ...), "kept": len(wanted)}
        rows, columns = torch.nested.to_padded_tensor(is_sampled, 0).nonzero().unbind(1)
        kept, places = (columns - 1).unique(return_inverse=True)
        return inputs | {"logits_to_keep": kept}, {"wanted": (rows, places), "kept": len(kept)}

    def prepare_model_outputs(self, output: Any, output_args: Any, **_: object) -> dict[str, Any]:
        # verl gives some models, such as Qwen3.5, a forward pass that ignores `logits_to_keep`.
        if output.logits.shape[1] != output_args["kept"]:
            raise Unsupported("verl cannot train this architecture. Use `trainer: embedded`.")
        # On the side, since verl would keep whatever is returned until the step ends.
        self.sampled_logits = output.logits[output_args["wanted"]]
        return {}

    def to(
        self, device: str, model: bool = True, optimizer: bool = True, grad: bool = True
    ) -> None:
        leaves_gpu = device == "cpu" and model and torch.cuda.is_available()
        if leaves_gpu and not self.engine_config.offload_policy:
            # verl's own copy does not block, and FSDP reads it at once to pad an uneven shard.
            self.module.to("cpu")
        super().to(device, model, optimizer, grad)


def build_engine(job: VerlJob, *, is_reference: bool = False) -> FsdpEngine:
    """An engine with the checkpoint's weights, or for the reference the base model's."""
    on_gpu = torch.cuda.is_available()
    has_model = not is_reference and (job.checkpoint / MODEL_FOLDER).is_dir()
    folder = job.checkpoint / MODEL_FOLDER if has_model else job.base
    is_half = job.model.dtype == "bfloat16" or (
        job.model.dtype == "auto"
        and on_gpu
        and torch.cuda.is_bf16_supported(including_emulation=False)
    )
    sharding = {
        "strategy": "fsdp2",
        "use_torch_compile": False,
        # Or every rank would hold whole gradients until the last pass.
        "use_no_sync_for_gradient_accumulation": False,
        "mixed_precision": {"param_dtype": "bf16" if is_half else "fp32"},
        "param_offload": job.trainer.offload_parameters or is_reference,
        "optimizer_offload": job.trainer.offload_optimizer,
        **job.overrides.get("ref_fsdp_config" if is_reference else "fsdp_config", {}),
    }
    if not on_gpu:
        # It pins memory, which takes a GPU, and a dry run has nowhere to offload from.
        sharding["offload_policy"] = False
    optimizer = {
        "lr": job.train.lr,
        "betas": job.train.betas,
        "weight_decay": job.train.weight_decay,
        "clip_grad": job.train.max_grad_norm,
        **job.overrides.get("optim", {}),
    }
    engine = FsdpEngine(
        HFModelConfig(**_model_keywords(job, folder, on_gpu and is_half)),
        FSDPEngineConfig(**sharding),
        FSDPOptimizerConfig(**optimizer),
        CheckpointConfig(),
    )
    try:
        engine.initialize()
    except (OSError, ImportError) as error:
        raise Unloadable(f"verl cannot load {folder}: {error}") from error
    _turn_dropout_off(engine.module)
    return engine


def _model_keywords(job: VerlJob, folder: Path, can_flash: bool) -> dict[str, Any]:
    has_flash = can_flash and importlib.util.find_spec("flash_attn") is not None
    attention = job.model.attention or ("flash_attention_2" if has_flash else "sdpa")
    given = job.overrides.get("model", {})
    config = {"attn_implementation": attention, **given.get("override_config", {})}
    if not torch.cuda.is_available() and "flash" in config["attn_implementation"]:
        config["attn_implementation"] = "sdpa"
    keywords = {
        "path": str(folder),
        # A tokenizer that a newer Transformers saved need not load here, and ids need none.
        "load_tokenizer": False,
        "use_remove_padding": job.trainer.remove_padding,
        "enable_gradient_checkpointing": job.trainer.gradient_checkpointing,
        **given,
        "override_config": config,
    }
    if not torch.cuda.is_available():
        keywords["enable_activation_offload"] = False
    if job.model.lora:
        adapter = str(job.checkpoint / ADAPTER_FOLDER)
        keywords |= {"lora_rank": job.model.lora.rank, "lora_adapter_path": adapter}
    return keywords


def _turn_dropout_off(model: torch.nn.Module) -> None:
    """Sets dropout to 0. Evaluation mode would turn gradient checkpointing off too."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
                setattr(module, name, 0.0)
