"""A model's writers of turns that it did not sample."""

from pathlib import Path

from etude.chat.omissions import WholeTurnWriter
from etude.chat.renderer import Renderer
from etude.chat.stopping import stop_ids
from etude.chat.turns import TurnWriter
from etude.config.settings import ModelSettings
from etude.engines.hub import model_folder
from etude.schema.errors import Unsupported
from etude.schema.sampling import FIXED_NOW


class TurnWriters:
    """The model's chat template and end tokens, from which its writers are made."""

    def __init__(self, model: ModelSettings, root: Path) -> None:
        from etude.chat.template import ChatTemplate

        self._chat = ChatTemplate(folder := model_folder(model, root))
        self._renderer = Renderer(self._chat, model.tool_format, FIXED_NOW)
        self._ends, self._thinking = stop_ids(folder, self._chat.tokenizer), model.enable_thinking
        if not self._ends:
            raise Unsupported(f"{model.path} has no end token, so it could never learn to stop.")

    def writer(self, thinking: bool | None) -> TurnWriter:
        return TurnWriter(self._chat, self._renderer, thinking, self._ends[0], {*self._ends})

    def whole_writer(self, thinking: bool | None) -> WholeTurnWriter:
        thinking = self._thinking if thinking is None else thinking
        return WholeTurnWriter(self.writer(thinking), self._chat, self._renderer, thinking)
