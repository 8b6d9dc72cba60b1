"""A model behind any OpenAI-compatible endpoint. The client retries, as Retry-After says."""

import asyncio
import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import openai

from etude.config.secrets import Redactor
from etude.config.settings import EndpointSettings
from etude.rollouts.gateway.conversation import Message
from etude.rollouts.http import ApiError, bypass_proxies, is_loopback
from etude.schema.queries import Query, Reply, Speech
from etude.schema.records import Json
from etude.schema.sampling import Decoding

# Only OpenAI's own API has a code for it.
_FULL_CONTEXT = re.compile(r"context[ _](length|window|size)|maximum model length", re.IGNORECASE)


class EndpointModel:
    """`defaults` fill in what the agent leaves open. `for_training` asks for the sampled ids."""

    def __init__(
        self,
        settings: EndpointSettings,
        key: str | None,
        defaults: Decoding | None = None,
        weights_id: str = "",
        for_training: bool = False,
    ) -> None:
        self.name, self.weights_id = str(settings.model), weights_id
        self._defaults, self._for_training = defaults, for_training
        self._redact = Redactor().also(key or "")
        self._limit_name = "max_tokens"
        if is_loopback(host := urlsplit(str(settings.base_url)).hostname or ""):
            bypass_proxies(host)
        self._client = openai.AsyncOpenAI(
            base_url=settings.base_url,
            # Never none at all, or the client would send OPENAI_API_KEY to any endpoint.
            api_key=key or "none",
            # Likewise one from OPENAI_CUSTOM_HEADERS.
            default_headers={"Authorization": f"Bearer {key or 'none'}"},
            max_retries=settings.max_retries,
            timeout=settings.timeout_seconds,
        )

    def begin(self, query: Query, seed: int, on_progress: Callable[[], object] | None) -> "_Call":
        return _Call(asyncio.ensure_future(self.ask(query, seed)))

    async def close(self) -> None:
        await self._client.close()

    async def ask(self, query: Query, seed: int) -> Reply:
        if self._for_training:
            # Penalties and constraints would sample from a distribution that training lacks.
            for name in [*query.others, *["tool_choice"] * (query.tool_choice == "required")]:
                message = f"'{name}' cannot be used on an endpoint whose replies are trained on."
                raise ApiError(400, "unsupported_parameter", message, name)
        sampling = self._sampling(query, seed)
        asked = replace(query, wants_ids=True) if self._for_training else query
        path, body = _request(asked, self._for_training)
        content = self._redact(await self._post(path, body, sampling))
        try:
            # NaN and half characters could be neither saved nor sent on.
            json.dumps(content, ensure_ascii=False, allow_nan=False).encode()
            return _reply(query, content, sampling)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise self._failure(f"answered in no form of OpenAI's: {content!a:.200}") from None

    def _sampling(self, query: Query, seed: int) -> Json:
        names = ("temperature", "top_p", "max_tokens")
        given = {name: getattr(query, name) for name in names}
        sampling = {
            n: getattr(self._defaults, n, None) if v is None else v for n, v in given.items()
        }
        # Not every endpoint takes a seed, nor one of 64 bits.
        sampling["seed"] = seed % 2**31 if self._for_training or query.seed is not None else None
        sampling["stop"] = query.stop or None
        return {name: value for name, value in sampling.items() if value is not None}

    async def _post(self, path: str, body: Json, sampling: Json) -> Any:
        limit_name = self._limit_name if "messages" in body else "max_tokens"
        named = {limit_name if k == "max_tokens" else k: v for k, v in sampling.items()}
        try:
            return await self._client.post(
                path, body={**body, **named, "model": self.name}, cast_to=object
            )
        except openai.APIStatusError as error:
            is_renamed = (error.code, error.param) == ("unsupported_parameter", "max_tokens")
            if is_renamed and "max_tokens" in named and "messages" in body:
                self._limit_name = "max_completion_tokens"
                return await self._post(path, body, sampling)
            raise self._refusal(error) from None
        except (openai.OpenAIError, ValueError) as error:
            raise self._failure(f"gave no answer: {error}") from None

    def _refusal(self, error: openai.APIStatusError) -> ApiError:
        said = error.body.get("message") if isinstance(error.body, dict) else None
        message = self._redact(str(said or error.message))[:1000]
        if error.status_code not in (400, 413, 422):
            return self._failure(f"answered with status {error.status_code}: {message}")
        is_full = _FULL_CONTEXT.search(f"{error.code} {message}")
        # vLLM's code is only the status again.
        own = "invalid_value" if str(error.code or 0).isdecimal() else str(error.code)
        code = "context_length_exceeded" if is_full else own
        return ApiError(400, code, message, error.param)

    def _failure(self, problem: str) -> ApiError:
        message = f"The model {self.name} at {self._client.base_url} {problem}"
        return ApiError(502, "endpoint_error", self._redact(message))


class _Call:
    """The endpoint is never asked to stream, so that any failure can be retried."""

    def __init__(self, reply: asyncio.Future[Reply]) -> None:
        self.reply = reply

    def so_far(self) -> Speech:
        return Speech()

    def break_off(self) -> None:
        self.reply.cancel()


def _request(query: Query, needs_logprobs: bool) -> tuple[str, Json]:
    body = query.others | ({"return_token_ids": True} if query.wants_ids else {})
    alternatives = query.top_logprobs or 0 if needs_logprobs else query.top_logprobs
    if query.prompt is not None:
        logprobs = {} if alternatives is None else {"logprobs": alternatives}
        return "/completions", body | {"prompt": query.prompt, **logprobs}
    body["messages"] = query.messages
    if alternatives is not None:
        body |= {"logprobs": True} | ({"top_logprobs": alternatives} if alternatives else {})
    if query.enable_thinking is not None:
        body["chat_template_kwargs"] = {"enable_thinking": query.enable_thinking}
    if query.tools:
        body["tools"] = query.tools
        if query.tool_name:
            body["tool_choice"] = {"type": "function", "function": {"name": query.tool_name}}
        elif query.tool_choice != "auto":
            body["tool_choice"] = query.tool_choice
        if not query.parallel_tool_calls:
            body["parallel_tool_calls"] = False
    return "/chat/completions", body


def _reply(query: Query, content: Json, sampling: Json) -> Reply:
    choice, usage = content["choices"][0], content.get("usage") or {}
    logprobs = choice.get("logprobs") or {}
    if query.prompt is None:
        said = choice["message"]
        message = Message.model_validate(said | {"role": "assistant"}).plain()
        text = message["content"] or said.get("refusal") or ""
        reasoning = message.get("reasoning_content") or said.get("reasoning") or ""
        speech = Speech(str(text), str(reasoning), message.get("tool_calls", []))
        details = logprobs.get("content") or []
    else:
        speech, details = Speech(str(choice["text"])), _rows(logprobs)
    prompt_ids = content.get("prompt_token_ids") or choice.get("prompt_token_ids") or []
    ids = choice.get("token_ids") or []
    return Reply(
        speech,
        str(choice.get("finish_reason") or "stop"),
        sampling,
        prompt_tokens=int(usage.get("prompt_tokens") or len(prompt_ids)),
        completion_tokens=int(usage.get("completion_tokens") or len(ids)),
        prompt_ids=list(map(int, prompt_ids)),
        completion_ids=list(map(int, ids)),
        logprobs=[float(detail["logprob"]) for detail in details]
        if len(details) == len(ids)
        else [],
        token_details=None if query.top_logprobs is None else details,
    )


def _rows(columns: Json) -> list[Json]:
    """The older API's log-probabilities, in the form of the chat API's."""
    tokens = columns.get("tokens") or []
    alternatives = columns.get("top_logprobs") or [None] * len(tokens)
    return [
        {
            "token": token,
            "logprob": logprob,
            "top_logprobs": [{"token": t, "logprob": p} for t, p in (others or {}).items()],
        }
        for token, logprob, others in zip(
            tokens, columns.get("token_logprobs") or [], alternatives, strict=True
        )
    ]
