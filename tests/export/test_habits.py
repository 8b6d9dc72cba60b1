"""An export's chat template and generation config, as stock Transformers applies them."""

import json
import shutil

import pytest
import torch
import transformers

from etude.chat.fitting import TemplateAdapter
from etude.chat.renderer import Renderer
from etude.config.settings import ModelSettings
from etude.export.chat_template import as_trained
from etude.export.checkpoints import save_decoding
from etude.export.conversations import _for_templates
from etude.schema.sampling import Decoding
from tests.support.calls import TOOLS, used
from tests.support.chat_templates import chat_template
from tests.support.rendering import query_of

ASKED = [{"role": "system", "content": "Use tools."}, {"role": "user", "content": 'Is "é" <wet>?'}]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("smollm2", {}),
        ("smollm2", {"tool_format": "llama3_json"}),
        ("in_turns", {}),
        ("hermes", {"enable_thinking": False}),
        ("llama", {"tool_format": "hermes"}),
    ],
)
def test_the_template_writes_the_prompts_of_training(name, settings):
    chat, model = chat_template(name), ModelSettings(path="any", **settings)
    template, renderer = as_trained(chat, model), Renderer(chat, model)
    assert template not in (None, chat.source)
    for messages in (ASKED[1:], ASKED, [*ASKED, *used("Basel", "Bern")]):
        written = chat.tokenizer.apply_chat_template(
            list(map(_for_templates, messages)),
            tools=TOOLS,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=True,
        )
        assert written == renderer.render(query_of(messages, tools=TOOLS)).text


def test_a_template_that_knows_tools_stays_and_one_that_differs_is_not_offered(monkeypatch):
    model = ModelSettings(path="any")
    assert as_trained(chat := chat_template("hermes"), model) == chat.source
    monkeypatch.setattr(TemplateAdapter, "_with_guide", lambda self, messages, tools: messages)
    assert as_trained(chat_template("smollm2"), model) is None


@pytest.mark.parametrize("temperature", [0.0, 0.5])
def test_the_base_models_penalties_and_filters_are_not_applied(temperature, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    habits = {"do_sample": True, "top_k": 2, "top_p": 0.3, "min_p": 0.9, "temperature": 0.7}
    habits |= {"repetition_penalty": 3.0, "no_repeat_ngram_size": 1, "suppress_tokens": [5]}
    (base / "generation_config.json").write_text(json.dumps(habits))
    save_decoding(Decoding(temperature, 1.0, 3), base, tmp_path)
    config = transformers.GenerationConfig.from_pretrained(tmp_path)
    config.save_pretrained(tmp_path / "again")
    config.update(return_dict_in_generate=True, output_scores=True, output_logits=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(0)
    out = model.generate(torch.tensor([[5, 9, 30]]), generation_config=config)
    scores, logits = torch.cat(out.scores), torch.cat(out.logits)
    torch.testing.assert_close(scores, logits / (temperature or 1))
    assert len(scores) == 3
    assert temperature or out.sequences[0, 3:].tolist() == logits.argmax(-1).tolist()
