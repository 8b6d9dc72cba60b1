"""Sentence embeddings on the CPU, and finding a memory's tips by them."""

import threading
from functools import lru_cache
from pathlib import Path

import torch
from transformers import AutoModel

from etude.chat.template import load_tokenizer, why_unloadable
from etude.config.settings import ModelSettings
from etude.engines.hub import model_folder
from etude.schema.errors import Unloadable
from etude.schema.version import Memory

_MOST_TOKENS = 256
_CACHED = 4096
_BATCH_SIZE = 64


class Embedder:
    """A sentence embedding model. It gives texts' vectors at unit length."""

    def __init__(self, model: ModelSettings, root: Path) -> None:
        folder = model_folder(model, root)
        options = {"dtype": torch.float32, "use_safetensors": True, "use_kernels": False}
        try:
            self._tokenizer = load_tokenizer(folder)
            self._model = AutoModel.from_pretrained(folder, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            reason = why_unloadable(error)
            raise Unloadable(f"the embedder {model.path} cannot be loaded: {reason}") from error

    @torch.inference_mode()
    def __call__(self, texts: list[str]) -> torch.Tensor:
        # A tokenizer refuses half a character.
        texts = [text.encode(errors="replace").decode() for text in texts]
        order, vectors = torch.tensor([len(text) for text in texts]).argsort(), []
        for rows in order.split(_BATCH_SIZE):
            options = {"truncation": True, "max_length": _MOST_TOKENS, "padding": len(rows) > 1}
            batch = self._tokenizer([texts[row] for row in rows], return_tensors="pt", **options)
            states = self._model(**batch).last_hidden_state
            vectors.append((states * batch["attention_mask"][..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(vectors)[order.argsort()])


class Retriever:
    """Gives the best tips whose situations are near to a given one."""

    def __init__(self, memory: Memory, root: Path) -> None:
        self._retrieval = retrieval = memory.retrieval
        embedder = Embedder(
            ModelSettings(path=retrieval.embedder, revision=retrieval.revision), root
        )
        self._lock = threading.Lock()
        # A group's rollouts meet the same situations. Each is embedded alone, since a batch's
        # rounding could move a cosine across the threshold.
        self.embed = lru_cache(_CACHED)(lambda text: embedder([text])[0])
        # Of equal scores the newest is first.
        self._tips = sorted(memory.tips, key=lambda tip: tip.score)[::-1]
        self._keys = torch.stack([self.embed(tip.situation) for tip in self._tips])

    def __call__(self, situation: str) -> list[str]:
        with self._lock:
            is_near = (self._keys @ self.embed(situation)) > self._retrieval.min_similarity
        near = (tip.text for tip, fits in zip(self._tips, is_near.tolist(), strict=True) if fits)
        return list(dict.fromkeys(near))[: self._retrieval.tips_shown]
