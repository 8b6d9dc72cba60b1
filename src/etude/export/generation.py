"""A generation config with which Transformers decodes as the evaluation did."""

import json
from pathlib import Path

from etude.chat.stopping import GENERATION_FILE
from etude.schema.records import Json
from etude.schema.sampling import Decoding

_TOKENS = ("bos_token_id", "pad_token_id", "eos_token_id")
# Etude applies none of these. They are spelt out, since `generate` fills gaps from the base model.
_OFF: Json = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
}
_OFF_IN_SAMPLING: Json = {"min_p": 0.0, "typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0}


def save_decoding(decoding: Decoding, model: Path | None, out: Path) -> None:
    """Writes the config into `out`. Of those in the folder `model`, only special tokens stay."""
    has_own = model is not None and (model / GENERATION_FILE).is_file()
    own = json.loads((model / GENERATION_FILE).read_bytes()) if model and has_own else {}
    settings = {key: own[key] for key in _TOKENS if key in own}
    settings |= {key: off for key, off in _OFF.items() if own.get(key)}
    settings |= {
        "do_sample": decoding.temperature > 0,
        "max_new_tokens": decoding.max_tokens,
        "repetition_penalty": 1.0,
    }
    # Transformers would refuse to save the model again with these and no sampling.
    if decoding.temperature > 0:
        settings |= {"temperature": decoding.temperature, "top_p": decoding.top_p, "top_k": 0}
        settings |= {key: off for key, off in _OFF_IN_SAMPLING.items() if own.get(key)}
    (out / GENERATION_FILE).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
