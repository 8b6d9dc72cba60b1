"""Real tokenizers, with their own chat templates or those of other families."""

import copy
import importlib.util
import string
import tempfile
from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, normalizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from etude.chat.template import ChatTemplate

ON_HUB = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"),
    "granite": ("ibm-granite/granite-4.0-350m", "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2"),
    # Llama 3's vocabulary, with the tags of hermes and of reasoning added.
    "smollm3": ("HuggingFaceTB/SmolLM3-3B", "fcdab600285a1a9288ed2b08a38e2499bb9cca79"),
}

# Short templates with the habits of a family, for where its own cannot be had.
_HERMES = r"""
{%- if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\n' }}
  {%- if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}
    {{- '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}
  {%- endif %}
  {{- m.content }}
  {%- for c in m.tool_calls %}
    {{- '\n' if m.content or not loop.first }}
    {{- '<tool_call>\n' + c.function | tojson + '\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' }}"""
_LLAMA = r"""
{%- set head = '<|start_header_id|>%s<|end_header_id|>\n\n' %}
{{- bos_token + (head % 'system' + tools | tojson + '<|eot_id|>' if tools else '') }}
{%- for m in messages %}
  {{- head % m.role }}
  {%- if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
  {%- for c in m.tool_calls %}
    {{- {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}
  {%- else %}{{ m.content }}{% endfor %}
  {{- '<|eot_id|>' }}
{%- endfor %}
{{- head % 'assistant' }}"""
_IN_TURNS = r"""
{%- for m in messages %}
  {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('take turns') }}{% endif %}
  {{- '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' }}"""
STAND_INS = {
    "hermes": _HERMES + r"{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}",
    "always_thinks": _HERMES + r"{{ '<think>\n' }}",
    "llama": _LLAMA,
    "in_turns": _IN_TURNS,
}


@cache
def chat_template(name):
    """Any other name is a published template, of which TRL ships copies."""
    if name in ON_HUB:
        repository, revision = ON_HUB[name]
        files = ["tokenizer*", "special_tokens_map.json", "chat_template.jinja"]
        folder = snapshot_download(repository, revision=revision, allow_patterns=files)
        return ChatTemplate(Path(folder))
    if name == "sentencepiece":
        return _sentencepiece()
    chat = copy.copy(chat_template("smollm3"))
    chat.tokenizer = copy.copy(chat.tokenizer)
    chat.tokenizer._special_tokens_map = dict(chat.tokenizer._special_tokens_map)
    chat.source = chat.tokenizer.chat_template = STAND_INS.get(name) or _published(name)
    chat.tokenizer.bos_token = "<|begin_of_text|>"
    chat.tokenizer.eos_token = "<|eot_id|>" if name.startswith("llama") else "<|im_end|>"
    return chat


def _sentencepiece():
    """Like Llama 2's, it drops a leading space and spells the rest in bytes."""
    pieces = ["▁", *string.ascii_letters, *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(BPE({piece: at for at, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.chat_template = _IN_TURNS
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return ChatTemplate(Path(folder))


def _published(name):
    trl = importlib.util.find_spec("trl")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def stock_ids(chat, messages, **options):
    ids = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
    return ids["input_ids"]
