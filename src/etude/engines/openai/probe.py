"""Asks an endpoint one question, before any long work relies on it."""

from collections.abc import Callable, Sequence

from etude.config.secrets import reveal
from etude.config.settings import DecodingSettings, EndpointSettings
from etude.engines.openai.model import EndpointModel, EndpointOutage
from etude.schema.errors import Outage, WrongServer
from etude.schema.queries import Query, Reply
from etude.schema.sampling import Decoding
from etude.utils.http import ApiError
from etude.utils.loops import run_to_end

_QUESTION = "say hello"


def probe(
    settings: EndpointSettings,
    decodings: Sequence[DecodingSettings] = (),
    *,
    for_training: bool = False,
    role: str = "the sampler",
) -> Reply:
    """With each decoding of the real calls and nothing of its own, so that it fares as they do."""

    async def ask(defaults: Decoding | None) -> Reply:
        model = EndpointModel(settings, reveal(settings.api_key), defaults, "", for_training)
        try:
            return await model.ask(Query([{"role": "user", "content": _QUESTION}]), seed=0)
        finally:
            await model.close()

    try:
        replies = [run_to_end(ask(each.decoding)) for each in decodings]
        return replies[-1] if replies else run_to_end(ask(None))
    except ApiError as error:
        kind = Outage if isinstance(error, EndpointOutage) else WrongServer
        raise kind(f"{role} cannot be used. {error}") from error


def probe_for_training(
    settings: EndpointSettings,
    decode: Callable[[list[int]], str],
    decodings: Sequence[DecodingSettings] = (),
) -> None:
    reply = probe(settings, decodings, for_training=True)
    where = f"{settings.model} at {settings.base_url}"
    if not (reply.prompt_ids and reply.completion_ids and reply.logprobs):
        raise WrongServer(
            f"{where} gives no token ids or no log-probabilities, which training needs. Use a "
            "server that honours `return_token_ids`, such as vLLM, or `algorithm: baseline`."
        )
    if _QUESTION not in decode(reply.prompt_ids):
        raise WrongServer(f"{where} has another tokenizer than `model`. Serve the same model.")
