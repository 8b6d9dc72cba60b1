"""A sampler that always says the same: a whole back end in one file."""

from concurrent.futures import Future
from contextlib import nullcontext

from etude.chat.template import ChatTemplate
from etude.config.components import SamplerSettings
from etude.config.compose import blamed_on
from etude.engines.base import SamplerBackend
from etude.engines.hub import model_folder
from etude.schema.errors import InvalidValue
from etude.schema.sampling import Completion, Token


class ConstantSettings(SamplerSettings):
    text: str = "0"


class ConstantSampler(SamplerBackend):
    settings: ConstantSettings
    is_lost = False

    def check(self, scope):
        with blamed_on(scope, "sampler", "text"):
            if not self.settings.text:
                raise InvalidValue("sampler.text is empty.")

    def engine(self, model, persistent):
        self.max_model_len = model.max_model_len
        self._chat = ChatTemplate(model_folder(model, self.root))
        return nullcontext(self)

    def load(self, checkpoint):
        return self._chat, self

    def submit(self, prompt_ids, decoding, listener):
        ids, done = self._chat.encode(self.settings.text), Future()
        for token in ids:
            listener(Token(token, 0.0, [], is_end=False))
        done.set_result(Completion(ids, [0.0] * len(ids), "length"))
        return done
