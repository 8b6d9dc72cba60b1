"""A checkpoint, or the base model, made ready to answer through vLLM."""

from contextlib import ExitStack, closing
from pathlib import Path

from huggingface_hub.utils.tqdm import disable_progress_bars

from etude.chat.template import ChatTemplate, stop_ids
from etude.config.environment import home
from etude.config.settings import ModelSettings
from etude.engines.hub import model_folder
from etude.engines.machine import free_devices, interpreter
from etude.engines.vllm.checks import check_sampling, check_settings, load_on_attached
from etude.engines.vllm.launch import started
from etude.engines.vllm.sampler import VllmSampler
from etude.engines.vllm.server import Adapter, VllmServer, sweep
from etude.engines.vllm.settings import SERVED_NAME, VllmSettings, arguments, share_gpus
from etude.schema.errors import Unsupported
from etude.schema.version import ADAPTER_FOLDER, MODEL_FOLDER


class VllmEngine(ExitStack):
    """vLLM's servers, which stay up from one adapter to the next. Full weights restart them."""

    def __init__(self, model: ModelSettings, settings: VllmSettings, root: Path) -> None:
        super().__init__()
        check_settings(model, settings, root)
        disable_progress_bars()
        self._model, self._settings, self._root = model, settings, root
        self._base = model_folder(model, root)
        self._chat = ChatTemplate(self._base)
        self._servers: list[VllmServer] = []
        self._base_name = SERVED_NAME
        self._loaded: Adapter | None = None  # in servers of our own
        self._for_servers = self.enter_context(ExitStack())
        self._for_weights = self.enter_context(ExitStack())

    def load(self, checkpoint: Path | None) -> tuple[ChatTemplate, VllmSampler]:
        full, folder = (_part(checkpoint, name) for name in (MODEL_FOLDER, ADAPTER_FOLDER))
        adapter = Adapter.read(folder) if folder else None
        if self._settings.base_url and full:
            raise Unsupported(
                f"{checkpoint} has full weights, which a running vLLM server cannot load. Remove "
                "sampler.base_url, so that Etude starts vLLM."
            )
        self._for_weights.close()
        if self._settings.base_url:
            self._attach(adapter)
        else:
            self._start(full or self._base, adapter)
        ends = {*stop_ids(full or self._base, self._chat.tokenizer)}
        weights, limit = adapter or self._base_name, self._model.max_model_len
        sampler = VllmSampler(self._servers, weights, limit, ends)
        return self._chat, self._for_weights.enter_context(closing(sampler))

    def _start(self, folder: Path, adapter: Adapter | None) -> None:
        model, settings = self._model, self._settings
        if not (self._loaded and adapter):
            self._for_servers.close()
            shares = share_gpus(model, settings)
            rank = adapter.rank if adapter else None
            line = arguments(model, settings, folder.resolve(), rank, on_gpu=any(shares))
            free_devices()
            python = interpreter("vllm", settings.python, self._root)
            self._servers = self._for_servers.enter_context(started(python, line, shares, settings))
        for server in self._servers:
            if self._loaded and adapter:
                server.unload(self._loaded.name)
            if adapter:
                adapter.load(server)
        self._loaded = adapter

    def _attach(self, adapter: Adapter | None) -> None:
        [server] = self._servers = [VllmServer.attached(self._settings)]
        # Every time, since the server may have been started anew since setup.
        self._base_name = check_sampling(server, self._model, self._settings, self._root)
        if adapter is None:
            return
        # `tune` may keep its runs outside the project.
        runs = [folder for folder in adapter.folder.parents if folder.name == "runs"][:1]
        sweep(server, [home(self._root), *runs], adapter)
        load_on_attached(server, adapter)
        self._for_weights.callback(server.unload, adapter.name)


def _part(checkpoint: Path | None, name: str) -> Path | None:
    return checkpoint / name if checkpoint and (checkpoint / name).is_dir() else None
