"""Asks each endpoint that the run names what it can do."""

from collections.abc import Iterator
from pathlib import Path

from etude.cli.doctor.findings import Check, checking
from etude.config.compose import Config
from etude.config.sent import sent_decodings, sent_to
from etude.config.settings import EndpointSettings, ModelSettings
from etude.engines.openai.probe import probe
from etude.engines.vllm.checks import check_server
from etude.pipeline.engine_checks import distinct_samplers, training_endpoints
from etude.schema.errors import Inaccessible, InputError, TransientError, WrongServer
from etude.schema.queries import Reply

# A person is waiting, so a server that is down is not tried again.
_ONCE = {"max_retries": 0, "timeout_seconds": 60}


def check_endpoints(config: Config, model: ModelSettings, root: Path) -> Iterator[Check]:
    for scope in distinct_samplers(config, "openai", "vllm"):
        if not (sampler := scope.settings.sampler).base_url:
            continue
        with checking(f"sampler at {sampler.base_url}") as check:
            if sampler.name == "vllm":
                check_server(model, sampler.model_copy(update=_ONCE), root)
                check.say("it serves the model, gives log-probabilities, and loads adapters.")
            else:
                _check_sampler(check, sampler, config)
        yield check
    for name, helper in config.settings.auxiliary_models.items():
        with checking(f"{name} at {helper.base_url}") as check:
            _ask(helper, config, f"auxiliary_models.{name}", for_training=False)
            check.say(f"{helper.model} answers.")
        yield check


def _check_sampler(check: Check, sampler: EndpointSettings, config: Config) -> None:
    for_training = sampler in training_endpoints(config)
    reply = _ask(sampler, config, "sampler", for_training=for_training)
    if not for_training:
        check.say(f"{sampler.model} answers, which is all that a baseline needs.")
    elif reply.prompt_ids and reply.completion_ids and reply.logprobs:
        check.say(f"{sampler.model} answers with token ids and log-probabilities.")
    else:
        raise WrongServer(
            f"{sampler.model} gives no token ids or no log-probabilities, which training needs. "
            "Use a server that honours `return_token_ids`, such as vLLM, or `algorithm: baseline`."
        )


def _ask(settings: EndpointSettings, config: Config, section: str, *, for_training: bool) -> Reply:
    decodings = sent_to(settings, sent_decodings(config))
    try:
        return probe(settings.model_copy(update=_ONCE), decodings, for_training=for_training)
    except (InputError, TransientError) as error:
        problem = error.__cause__ or error
        raise Inaccessible(f"{problem} Check base_url, model and api_key in {section}.") from None
