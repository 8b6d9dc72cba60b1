"""Loading a model or a checkpoint runs none of the code that came with it."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from etude.chat.template import ChatTemplate
from etude.config.settings import ModelSettings
from etude.engines.embedded.weights import load_weights, save_new_adapter
from etude.engines.retriever import Retriever
from etude.schema.errors import Damaged, Unloadable
from etude.schema.version import Memory, TipRetrieval


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def edit(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_a_models_own_code_is_not_run_though_the_terminal_says_yes(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("builtins.input", lambda _: "y")
    folder, ran = shutil.copytree(tiny_model(), tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w').close()\n")
    classes = dict.fromkeys(["AutoConfig", "AutoModel", "AutoModelForCausalLM"], "own.Own")
    edit(folder / "config.json", model_type="own", auto_map=classes)
    tokenizers = {"AutoTokenizer": ["own.Own", "own.Own"]}
    edit(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map=tokenizers)
    settings = ModelSettings(path=str(folder), device="cpu")
    for load in (
        lambda: load_weights(settings, tmp_path),
        lambda: save_new_adapter(settings, folder, 0, tmp_path / "checkpoint"),
        lambda: ChatTemplate(folder),
        lambda: Retriever(Memory(TipRetrieval(str(folder), "any", 0, 1)), tmp_path),
    ):
        with pytest.raises(Unloadable, match="custom code"):
            load()
    assert not ran.exists()


def test_a_pickle_in_a_checkpoint_is_not_opened(tiny_model, tmp_path):
    settings = ModelSettings(path=str(tiny_model()), device="cpu")
    save_new_adapter(settings, tiny_model(), 0, tmp_path)
    (tmp_path / "adapter/adapter_model.safetensors").unlink()
    (tmp_path / "adapter/adapter_model.bin").write_bytes(pickle.dumps(Toucher(tmp_path / "ran")))
    with pytest.raises(Damaged, match=r"adapter_model\.safetensors"):
        load_weights(settings, tmp_path, tmp_path)
    assert not (tmp_path / "ran").exists()
