"""An OpenAI-compatible endpoint that records every call with the very token ids of the model."""

import asyncio
import time
from dataclasses import asdict

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from etude.rollouts.agent import LLM
from etude.rollouts.openai_api import ApiError, ChatRequest, chat_reply, parse_chat_request
from etude.rollouts.store import Lease, Outcome, StaleAttempt, Store
from etude.schema.identity import derive_seed
from etude.schema.records import Call, Json, Status
from etude.schema.sampling import Decoding, Policy

_ATTEMPT_PATH = "/rollouts/{rollout_id}/attempts/{attempt}/v1"


class Gateway:
    def __init__(self, store: Store, policy: Policy, defaults: Decoding) -> None:
        self._store = store
        self._policy = policy
        self._defaults = defaults
        self._faults: dict[Lease, Outcome] = {}
        self.app = FastAPI(openapi_url=None)
        self.app.get("/health")(self._health)
        self.app.post(f"{_ATTEMPT_PATH}/chat/completions")(self._chat_completions)
        self.app.exception_handler(HTTPException)(self._unknown_route)

    def endpoint(self, origin: str, lease: Lease) -> LLM:
        path = _ATTEMPT_PATH.format(rollout_id=lease.rollout_id, attempt=lease.attempt)
        return LLM(base_url=origin + path, model=self._policy.model, api_key=lease.key)

    def take_fault(self, lease: Lease) -> Outcome | None:
        """Why the attempt's last call failed, which an agent's own error handling may hide."""
        return self._faults.pop(lease, None)

    async def _health(self) -> Json:
        return {"status": "ok"}

    async def _unknown_route(self, request: Request, error: HTTPException) -> JSONResponse:
        message = f"Etude's gateway does not serve {request.method} {request.url.path}."
        refusal = ApiError(error.status_code, "unknown_url", message)
        return JSONResponse(refusal.body, refusal.status)

    async def _chat_completions(
        self, rollout_id: str, attempt: int, request: Request
    ) -> JSONResponse:
        key = request.headers.get("authorization", "").removeprefix("Bearer ")
        try:
            call = await self._answer(Lease(rollout_id, attempt, key), request)
        except StaleAttempt:
            error = ApiError(401, "invalid_api_key", "The key is wrong, or its attempt has ended.")
            return JSONResponse(error.body, error.status)
        except ApiError as error:
            return JSONResponse(error.body, error.status)
        return JSONResponse(chat_reply(call))

    async def _answer(self, lease: Lease, http_request: Request) -> Call:
        started_at = time.time()
        rollout, index = self._store.begin_call(lease)
        self._faults.pop(lease, None)
        request = parse_chat_request(await http_request.body())
        messages = [message.model_dump(exclude_none=True) for message in request.messages]
        prompt_ids = self._prompt(lease, messages)
        # A seed fixed in the agent must not make every rollout of a group the same.
        decoding = self._decoding(
            request, prompt_ids, derive_seed(rollout.seed, index, request.seed)
        )
        try:
            completion = await asyncio.wrap_future(
                self._policy.sampler.submit(prompt_ids, decoding)
            )
        except Exception as error:
            message = f"The sampler failed: {type(error).__name__}: {error}"
            self._faults[lease] = Outcome(Status.ERRORED, error=message)
            raise ApiError(500, "sampler_error", message) from error
        spoken = completion.token_ids[: -1 if completion.finish_reason == "stop" else None]
        call = Call(
            rollout_id=lease.rollout_id,
            attempt=lease.attempt,
            index=index,
            model=self._policy.model,
            weights_id=self._policy.weights_id,
            # A greedy choice has no policy gradient, and a reply that the client gave up on had
            # no part in the reward.
            trainable=decoding.temperature > 0 and not await http_request.is_disconnected(),
            messages=messages,
            response={"role": "assistant", "content": self._policy.chat.decode(spoken)},
            prompt_ids=prompt_ids,
            completion_ids=completion.token_ids,
            logprobs=completion.logprobs,
            temperature=decoding.temperature,
            sampling=asdict(decoding),
            finish_reason=completion.finish_reason,
            started_at=started_at,
            ended_at=time.time(),
        )
        self._store.record(lease, call)
        return call

    def _prompt(self, lease: Lease, messages: list[Json]) -> list[int]:
        try:
            prompt_ids = self._policy.chat.encode(messages)
        except ValueError as error:
            raise ApiError(400, "invalid_value", str(error), "messages") from error
        limit = self._policy.sampler.max_model_len
        if len(prompt_ids) >= limit:
            message = (
                f"This model's maximum context length is {limit} tokens (model.max_model_len), "
                f"and the messages take {len(prompt_ids)}."
            )
            self._faults[lease] = Outcome(Status.CONTEXT_EXCEEDED, error=message)
            raise ApiError(400, "context_length_exceeded", message, "messages")
        return prompt_ids

    def _decoding(self, request: ChatRequest, prompt_ids: list[int], seed: int) -> Decoding:
        defaults = self._defaults
        max_tokens = request.max_completion_tokens or request.max_tokens or defaults.max_tokens
        return Decoding(
            temperature=defaults.temperature
            if request.temperature is None
            else request.temperature,
            top_p=request.top_p or defaults.top_p,
            max_tokens=min(max_tokens, self._policy.sampler.max_model_len - len(prompt_ids)),
            seed=seed,
        )
