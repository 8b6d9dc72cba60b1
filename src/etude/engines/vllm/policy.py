"""A checkpoint, or the base model, made ready to answer through vLLM."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from huggingface_hub.utils.tqdm import disable_progress_bars

from etude.config.environment import home
from etude.config.settings import ModelSettings, SamplerSettings
from etude.engines.chat import ChatTemplate
from etude.engines.devices import free_devices
from etude.engines.hub import end_tokens, model_folder
from etude.engines.interpreters import interpreter
from etude.engines.vllm.adapters import Adapter, sweep, unload
from etude.engines.vllm.checks import cannot_load, check_sampling, check_settings
from etude.engines.vllm.command import SERVED_NAME, arguments
from etude.engines.vllm.devices import share_gpus
from etude.engines.vllm.launch import started
from etude.engines.vllm.sampler import VllmSampler
from etude.engines.vllm.server import Server, ServerError
from etude.schema.errors import InputError
from etude.schema.version import ADAPTER_FOLDER, MODEL_FOLDER

Serving = tuple[list[Server], Adapter | str]


@contextmanager
def open_policy(
    model: ModelSettings, settings: SamplerSettings, root: Path, checkpoint: Path | None
) -> Iterator[tuple[ChatTemplate, VllmSampler]]:
    check_settings(model, settings, root)
    disable_progress_bars()
    base = model_folder(model, root)
    chat = ChatTemplate(base)
    full, adapter_folder = (_part(checkpoint, name) for name in (MODEL_FOLDER, ADAPTER_FOLDER))
    adapter = Adapter.read(adapter_folder) if adapter_folder else None
    if settings.base_url and full:
        raise InputError(
            f"{checkpoint} has full weights, which a running vLLM server cannot load. Remove "
            "sampler.base_url, so that Etude starts vLLM."
        )
    ends = [chat.tokenizer.eos_token_id, *end_tokens(full or base)]
    stop_ids = {token for token in ends if token is not None}
    serving = (
        _attached(model, settings, root, adapter)
        if settings.base_url
        else _own(model, settings, root, full or base, adapter)
    )
    with (
        serving as (servers, weights),
        closing(VllmSampler(servers, weights, model.max_model_len, stop_ids)) as sampler,
    ):
        yield chat, sampler


@contextmanager
def _own(
    model: ModelSettings,
    settings: SamplerSettings,
    root: Path,
    folder: Path,
    adapter: Adapter | None,
) -> Iterator[Serving]:
    shares = share_gpus(model, settings)
    rank = adapter.rank if adapter else None
    line = arguments(model, settings, folder.resolve(), rank, on_gpu=any(shares))
    free_devices()
    with started(interpreter("vllm", settings.python, root), line, shares, settings) as servers:
        if adapter:
            for server in servers:
                adapter.load(server)
        yield servers, adapter or SERVED_NAME


@contextmanager
def _attached(
    model: ModelSettings, settings: SamplerSettings, root: Path, adapter: Adapter | None
) -> Iterator[Serving]:
    server = Server.attached(settings)
    # At every stage, since the server may have been started anew since setup.
    name = check_sampling(server, model, settings, root)
    if adapter is None:
        yield [server], name
        return
    # `tune` may keep its runs outside the project.
    runs = [folder for folder in adapter.folder.parents if folder.name == "runs"][:1]
    sweep(server, [home(root), *runs], adapter)
    try:
        adapter.load(server)
    except ServerError as error:
        raise cannot_load(adapter, error) from None
    try:
        yield [server], adapter
    finally:
        unload(server, adapter.name)


def _part(checkpoint: Path | None, name: str) -> Path | None:
    return checkpoint / name if checkpoint and (checkpoint / name).is_dir() else None
