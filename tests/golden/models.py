"""The golden runs' models: a tiny one that is the same on every machine, and a scripted one."""

import json
import random
import re
import string
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE

START, END = "<|im_start|>", "<|im_end|>"
# One token each, so that a random model thinks and calls tools.
THOUGHT = "<think>\nhm\n</think>\n\n"
CALLS = [
    f"<tool_call>\n{json.dumps({'name': 'walk', 'arguments': {'steps': steps}})}\n</tool_call>"
    for steps in (1, 2)
]
# "ab" is also "a" then "b", so a decoded reply need not encode to the ids that were sampled.
TOKENS = [START, END, *string.printable, "ab", THOUGHT, *CALLS]
_WORDS = {"7": 1, "8": 1, "a": 1, "b": 1, "ab": 1, END: 1}
_ACTIONS = {"7": 0.9, THOUGHT: 1, CALLS[0]: 1.1, CALLS[1]: 1.1, END: 1.2}

_PLAIN = (
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tool role') }}{% endif %}"
    "<|im_start|>{{ m.role[0] }}{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a{% endif %}"
)
_HERMES = r"""
{%- if tools %}{{ '<|im_start|>s' + tools | tojson + '<|im_end|>' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' + m.role[0] }}
  {%- if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}
    {{- '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}
  {%- endif %}
  {{- m.content }}
  {%- for c in m.tool_calls %}
    {{- '<tool_call>\n' + c.function | tojson + '\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>a' }}{% endif %}"""
# By name: the chat template, and the tokens that the model is likely to say.
MODELS = {
    "talker": (_PLAIN, _WORDS),
    "caller": (_HERMES, _ACTIONS),
    "untooled": (_PLAIN, _ACTIONS),
}


def save_preset(name):
    """Saves a model in the current folder, with a preset, whose path stays relative."""
    template, likely = MODELS[name]
    folder = Path("models", name)
    _network(likely).save_pretrained(folder)
    backend = Tokenizer(BPE({token: at for at, token in enumerate(TOKENS)}, [("a", "b")]))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([START, END])
    backend.add_tokens([THOUGHT, *CALLS])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    Path("conf/model").mkdir(parents=True, exist_ok=True)
    preset = {"path": folder.as_posix(), "device": "cpu", "lora": {"rank": 4, "alpha": 8}}
    Path(f"conf/model/{name}.yaml").write_text(json.dumps(preset))


@torch.no_grad()
def _network(likely):
    config = transformers.LlamaConfig(
        vocab_size=len(TOKENS),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=2048,
        bos_token_id=None,
        pad_token_id=None,
        eos_token_id=TOKENS.index(END),
    )
    model = transformers.LlamaForCausalLM(config)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            # torch's own random numbers differ between processors in their last bit.
            draw = random.Random(name).random
            values = [0.6 * draw() - 0.3 for _ in range(weight.numel())]
            weight.copy_(torch.tensor(values).view_as(weight))
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[0] = 0
    # The first feature is then constant, and acts as the head's bias.
    model.model.embed_tokens.weight[:, 0] = 2
    model.lm_head.weight[:, 0] = torch.tensor([2.5 * likely.get(token, 0) for token in TOKENS])
    return model


def _answer(request):
    """As a teacher, as APO's critic, and as its editor, whose every other rewrite is broken."""
    last = request["messages"][-1]
    if request.get("tools"):
        if last["content"] == "at 2":
            return {"content": "7"}
        call = {"name": "walk", "arguments": '{"steps": 1}'}
        calls = [{"id": f"call{len(request['messages'])}", "type": "function", "function": call}]
        return {"content": None, "reasoning_content": "go on", "tool_calls": calls}
    if not (prompt := re.search(r"<prompt>\n(.*?)\n</prompt>", last["content"])):
        return {"content": "7"}
    if not (advice := re.search(r"Be louder than (\d+)", last["content"])):
        task = re.search(r"train (\d+)", last["content"])[1]
        return {"content": f"Be louder than {task}."}
    rewrite = f"{prompt[1]}! {advice[1]}" if int(advice[1]) % 2 else "no variable"
    return {"content": f"<prompt>{rewrite}</prompt>"}


class _Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        message = _answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        ending = "tool_calls" if "tool_calls" in message else "stop"
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": ending}
        usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 12}
        body = json.dumps({"id": "reply", "model": "big", "choices": [choice], "usage": usage})
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def scripted_endpoint():
    """The settings of an auxiliary model that answers from this process."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Scripted) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield {"base_url": f"http://127.0.0.1:{server.server_port}/v1", "model": "big"}
        finally:
            server.shutdown()
