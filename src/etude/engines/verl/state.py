"""Sharded weights and optimizer state, to and from the files that the embedded trainer writes."""

import shutil
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import distribute_tensor
from transformers import AutoConfig, AutoModelForCausalLM

from etude.engines.verl.engine import FsdpEngine
from etude.engines.verl.job import VerlJob
from etude.schema.files import unreadable
from etude.schema.version import ADAPTER_FOLDER, MODEL_FOLDER, OPTIMIZER_FILE

_CONFIG = "adapter_config.json"
_PEFT_PREFIX = "base_model.model."


def read_adapter_config(job: VerlJob) -> bytes | None:
    return (job.checkpoint / ADAPTER_FOLDER / _CONFIG).read_bytes() if job.model.lora else None


def save(engine: FsdpEngine, base: Path, adapter_config: bytes | None, checkpoint: Path) -> None:
    """Saves a checkpoint. Every rank helps to gather what is trained, and the first one writes."""
    trained = _trained(engine)
    moments = {
        f"{name}/{part}": tensor
        for name, parameter in trained.items()
        for part, tensor in engine.optimizer.state.get(parameter, {}).items()
    }
    if (whole := _gather(moments)) is not None:
        save_file(whole, checkpoint / OPTIMIZER_FILE)
    del whole
    if (whole := _gather(trained)) is None:
        return
    if adapter_config:
        _save_adapter(engine, whole, adapter_config, checkpoint / ADAPTER_FOLDER)
    else:
        _save_model(engine, whole, base, checkpoint / MODEL_FOLDER)


def load_optimizer(engine: FsdpEngine, path: Path) -> None:
    """Shards the optimizer's state. The file holds whole tensors, for any number of ranks."""
    trained = _trained(engine)
    try:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                name, _, part = key.rpartition("/")
                parameter, tensor = trained[name], file.get_tensor(key).clone()
                if tensor.ndim:
                    mesh, placements = parameter.device_mesh, parameter.placements
                    shard = distribute_tensor(tensor, mesh, placements, src_data_rank=None)
                    tensor = shard.to(parameter.device, parameter.dtype)
                elif engine.optimizer.defaults.get("fused"):
                    tensor = tensor.to(parameter.device)
                engine.optimizer.state[parameter][part] = tensor
    except (OSError, SafetensorError) as error:
        raise unreadable(path, error) from error


def _trained(engine: FsdpEngine) -> dict[str, Any]:
    # After a forward pass the outermost module holds whole copies in place of its shards.
    engine.module.reshard()
    parameters = engine.module.named_parameters()
    return {name.removeprefix(_PEFT_PREFIX): p for name, p in parameters if p.requires_grad}


def _gather(tensors: dict[str, Any]) -> dict[str, Tensor] | None:
    is_first = torch.distributed.get_rank() == 0
    gathered = {}
    for name, tensor in tensors.items():
        whole = tensor.detach()
        if hasattr(whole, "full_tensor"):
            whole = whole.to(whole.device_mesh.device_type).full_tensor()
        if is_first:
            gathered[name] = whole.to("cpu", torch.float32, copy=True).contiguous()
    return gathered if is_first else None


def _save_adapter(
    engine: FsdpEngine, weights: dict[str, Tensor], config: bytes, folder: Path
) -> None:
    named = {_PEFT_PREFIX + name: tensor for name, tensor in weights.items()}
    adapter = get_peft_model_state_dict(engine.module, named, save_embedding_layers=False)
    folder.mkdir()
    save_file(adapter, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    (folder / _CONFIG).write_bytes(config)


def _save_model(engine: FsdpEngine, weights: dict[str, Tensor], base: Path, folder: Path) -> None:
    # A stock model writes them, since FSDP renames the class and verl edits the config.
    config = AutoConfig.from_pretrained(base, trust_remote_code=False)
    with torch.device("meta"):
        stock = AutoModelForCausalLM.from_config(config, dtype="float32", trust_remote_code=False)
    saved = stock.state_dict().keys()
    buffers = {name: b.cpu() for name, b in engine.module.named_buffers() if name in saved}
    stock.save_pretrained(folder, state_dict=weights | buffers)
    if (base / "generation_config.json").exists():
        shutil.copyfile(base / "generation_config.json", folder / "generation_config.json")
