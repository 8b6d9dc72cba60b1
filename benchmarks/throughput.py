"""How many two-call rollouts a second pass through the gateway, the store and a runner.

All three share one process, as in a stage, and every call goes over HTTP. Only the sampler is not
the real one: it answers at once. The headline's agent has next to no HTTP client, so that the
figure is Etude's own cost. The second figure adds what the `openai` client costs.
"""

import argparse
import asyncio
import json
import sys
import time
from concurrent.futures import Future
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import openai
import yaml
from huggingface_hub import constants, snapshot_download

import etude
from etude.chat.template import ChatTemplate
from etude.config.settings import ModelSettings
from etude.engines.token_model import TokenModel
from etude.gateway.recording import Gateway
from etude.runner.agent.harness import AgentHarness
from etude.runner.loop import RunnerLoop
from etude.runner.spec import RunnerSpec
from etude.schema.sampling import Completion, Decoding, Token
from etude.store.types import DEFAULT_QUEUE
from etude.utils.http import address_of, listening, new_app, serving

TARGET = 200
AT_ONCE = 32
MODEL = Path(__file__).parents[1] / "conf/model/smollm2-135m.yaml"
GUIDE = "Reply with calc(expression). Once you have its result, reply with Answer: number."
REPLY = "calc(12 * 34)"


class InstantSampler:
    max_model_len = 2048
    is_lost = False

    def __init__(self, chat: ChatTemplate) -> None:
        end = chat.tokenizer.eos_token_id
        self.ids = [*chat.encode(REPLY), end]
        self._tokens = [Token(token_id, -0.5, [], token_id == end) for token_id in self.ids]

    def submit(self, prompt_ids, decoding, listener) -> Future[Completion]:
        for token in self._tokens:
            listener(token)
        done: Future[Completion] = Future()
        done.set_result(Completion(self.ids, [token.logprob for token in self._tokens], "stop"))
        return done


class Agent:
    async def training_rollout(self, task: dict, llm: etude.LLM) -> float:
        messages = [{"role": "system", "content": GUIDE}, {"role": "user", "content": task["text"]}]
        first = await self.say(llm, messages)
        messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "408"}]
        return float(await self.say(llm, messages) == REPLY)


class LightAgent(Agent):
    def __init__(self) -> None:
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def say(self, llm: etude.LLM, messages: list[dict]) -> str:
        url = urlsplit(llm.base_url)
        reader, writer = (
            self._idle.pop()
            if self._idle
            else await asyncio.open_connection(url.hostname, url.port)
        )
        body = json.dumps({"model": llm.model, "messages": messages})
        writer.write(
            f"POST {url.path}/chat/completions HTTP/1.1\r\nhost: {url.netloc}\r\n"
            f"authorization: Bearer {llm.api_key}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        length = int(head.partition(b"content-length:")[2].split()[0])
        reply = json.loads(await reader.readexactly(length))
        self._idle.append((reader, writer))
        return reply["choices"][0]["message"]["content"]


class OpenAIAgent(Agent):
    def __init__(self) -> None:
        self._client = openai.AsyncOpenAI(api_key="none", max_retries=0)

    async def say(self, llm: etude.LLM, messages: list[dict]) -> str:
        client = self._client.with_options(base_url=llm.base_url, api_key=llm.api_key)
        reply = await client.chat.completions.create(model=llm.model, messages=messages)
        return reply.choices[0].message.content


def instant_model() -> TokenModel:
    settings = ModelSettings(**yaml.safe_load(MODEL.read_text()))
    folder = snapshot_download(settings.path, revision=settings.revision, allow_patterns="*.json")
    chat = ChatTemplate(Path(folder))
    return TokenModel(settings, "base", chat, InstantSampler(chat), Decoding(1.0, 1.0, 64))


def measure(label: str, agent: Agent, model: TokenModel, count: int) -> float:
    tasks = [{"text": f"Shop {n} has 12 boxes of 34 pens. How many pens?"} for n in range(count)]
    with TemporaryDirectory() as folder, etude.open_store(Path(folder) / "store.db") as store:
        app, gateway = new_app(), Gateway(store, DEFAULT_QUEUE, model)
        gateway.add_routes(app)
        with listening() as listener, serving(app, listener, gateway.close):
            # A queue with a gateway stays open for this long.
            rules = {"unresponsive_seconds": 3600, "max_attempts": 1}
            store.configure(etude.Rules(gateway=address_of(listener), model=model.name, **rules))
            started, cpu_started = time.perf_counter(), time.process_time()
            ids = store.enqueue(tasks)
            with RunnerLoop(
                RunnerSpec(AgentHarness(agent), concurrency=AT_ONCE), store, DEFAULT_QUEUE
            ) as runner_loop:
                ended = cursor = 0
                while ended < count:
                    time.sleep(0.05)
                    runner_loop.check()
                    while (page := store.ended(DEFAULT_QUEUE, cursor)).rollouts:
                        ended, cursor = ended + len(page.rollouts), page.cursor
                rate = count / (time.perf_counter() - started)
                cpu = (time.process_time() - cpu_started) / count
        for task, transcript in zip(tasks, store.transcripts(ids), strict=True):
            rollout, calls = transcript.rollout, transcript.calls
            recorded = [
                (call.index, call.trainable, call.completion_ids)
                for call in calls
                if task["text"] in model.chat.decode(call.prompt_ids)
            ]
            wanted = [(index, True, model.sampler.ids) for index in range(2)]
            if (rollout.reward, len(calls), recorded) != (1, 2, wanted):
                sys.exit(f"{label}: a rollout was not recorded in full:\n{transcript}")
    print(
        f"{label:<14} {rate:5.0f} rollouts/s  {cpu * 1000:5.2f} ms of CPU each  ({count} checked)"
    )
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=3000)
    count = parser.parse_args().rollouts
    constants.HF_HUB_DISABLE_TELEMETRY = True
    model = instant_model()
    rate = measure("light client", LightAgent(), model, count)
    measure("openai client", OpenAIAgent(), model, count)
    if rate < TARGET:
        sys.exit(f"Missed the target of {TARGET} rollouts/s with the light client.")


if __name__ == "__main__":
    main()
