"""The user's code in the golden runs: agents, an advantage, a loss and a search."""

import json
from http.client import HTTPConnection
from urllib.parse import urlsplit

import etude

WALK = {
    "type": "function",
    "function": {
        "name": "walk",
        "parameters": {"type": "object", "properties": {"steps": {"type": "integer"}}},
    },
}


def chat(llm, messages, **options):
    """The reply's message. OpenAI's client takes longer to make than the model to answer."""
    url = urlsplit(llm.base_url)
    body = json.dumps({"model": llm.model, "messages": messages, **options})
    headers = {"Authorization": f"Bearer {llm.api_key}", "Content-Type": "application/json"}
    connection = HTTPConnection(url.netloc)
    try:
        connection.request("POST", f"{url.path}/chat/completions", body, headers)
        reply = json.load(connection.getresponse())
    finally:
        connection.close()
    if "error" in reply:
        raise RuntimeError(reply["error"])
    return reply["choices"][0]["message"]


def user(text):
    return {"role": "user", "content": text}


def worth(reply):
    return {"7": 1.0, "8": 0.5, "a": 0.25}.get((reply["content"] or "")[:1], 0.0)


def answer(task, llm):
    return worth(chat(llm, [user(task["question"])]))


def answer_exactly(task, llm):
    return float(answer(task, llm) == 1)


def answer_or_fail(task, llm):
    if (reward := answer(task, llm)) == 0.25:
        raise etude.PolicyFailure("no letters")
    return reward


def converse(task, llm):
    """Three turns, whose states recur, with a reward for each. As the expert it knows them."""
    messages, total = [{"role": "system", "content": "say 7"}, user(task["question"])], 0.0
    known = {"dictation": "7"} if llm.model == "expert" else {}
    for _ in range(3):
        reply = chat(llm, messages, **known)
        etude.emit_reward(reward := worth(reply) / 4)
        total += reward
        messages += [reply, user(f"has {total}")]
    return {"reward": total + 0.25 * (total > 0.5), "success": float(total > 0.5)}


def walk(task, llm):
    """Calls a tool to get to 2, in up to three turns."""
    messages, place = [user(task["question"])], 0
    for _ in range(3):
        messages.append(reply := chat(llm, messages, tools=[WALK]))
        if not reply.get("tool_calls"):
            break
        for call in reply["tool_calls"]:
            place += json.loads(call["function"]["arguments"])["steps"]
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": f"at {place}"})
    return 1 / (1 + abs(place - 2))


def prompted(task, llm, prompt: etude.PromptTemplate):
    text = prompt.format(**task)
    return min(text.count("!"), 2) * 0.375 + worth(chat(llm, [user(text)])) / 4


def rank(rewards):
    return [sum((own > other) - (own < other) for other in rewards) for own in rewards]


def reinforce(inputs):
    drift = inputs.logprobs - inputs.base_logprobs
    loss = -inputs.advantages * inputs.logprobs + 0.1 * drift**2 - 0.05 * inputs.entropy
    return {"loss": loss, "moved": inputs.logprobs - inputs.sampled_logprobs}


def best_ending(store, held_out, adapter, llm, options, prompt: etude.PromptTemplate):
    scores = {}
    for ending in (chat(llm, [user("an ending")], max_tokens=2)["content"], *options["endings"]):
        candidate = etude.PromptTemplate(prompt.template + ending)
        ids = store.enqueue(held_out, group_size=2, resources=store.publish({"prompt": candidate}))
        scores[candidate] = sum(said["reward"] for said in adapter(store.wait(ids)))
    store.publish({"prompt": max(scores, key=scores.get)})
