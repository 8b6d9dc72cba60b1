"""A model that says what a test tells it to, token by token, with a real tokenizer."""

import threading
from concurrent.futures import Future

from etude.config.settings import ModelSettings
from etude.engines.token_model import TokenModel
from etude.schema.sampling import Completion, Decoding, Token
from tests.support.chat_templates import chat_template

PATIENCE = 60


class Pause:
    """A place in a script at which the sampler waits for the test."""

    def __init__(self):
        self.reached, self.over = threading.Event(), threading.Event()


class ScriptedSampler:
    """Takes its scripts in turn, and repeats the last.

    A script is a text, or a list of texts, pauses and an exception to fail with.
    """

    max_model_len = 2048

    def __init__(self, chat, scripts):
        self._chat, self._scripts = chat, list(scripts)
        self.completions = []

    def submit(self, prompt_ids, decoding, listener=None):
        script = self._scripts.pop(0) if self._scripts[1:] else self._scripts[0]
        self.completions.append(future := Future())
        future.set_running_or_notify_cancel()

        def work():
            try:
                future.set_result(self._say(script, decoding.max_tokens, listener))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return future

    def _say(self, script, limit, listener):
        ids, end = [], self._chat.tokenizer.eos_token_id
        for token in self._tokens([script] if isinstance(script, str) else script):
            ids.append(token)
            is_stopped = listener(Token(token, -0.5, [], token == end)) or token == end
            if is_stopped or len(ids) == limit:
                break
        return Completion(ids, [-0.5] * len(ids), "stop" if is_stopped else "length")

    def _tokens(self, script):
        for step in script:
            if isinstance(step, Exception):
                raise step
            if isinstance(step, Pause):
                step.reached.set()
                assert step.over.wait(PATIENCE)
            else:
                yield from self._chat.encode(step)
        yield self._chat.tokenizer.eos_token_id


def scripted(*scripts, template="smollm2", name="policy", **settings):
    chat = chat_template(template)
    sampler, defaults = ScriptedSampler(chat, scripts), Decoding(1.0, 1.0, 256)
    return TokenModel(ModelSettings(path=name, **settings), "w0", chat, sampler, defaults)
