"""Finds a memory's tips for a situation, by sentence embeddings on the CPU."""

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


class Retriever:
    """Gives the best tips whose situations are near to a given one."""

    def __init__(self, memory: Memory, root: Path) -> None:
        self._retrieval = retrieval = memory.retrieval
        embedder = ModelSettings(path=retrieval.embedder, revision=retrieval.revision)
        folder = model_folder(embedder, root)
        options = {"dtype": torch.float32, "use_safetensors": True, "use_kernels": False}
        try:
            self._tokenizer = load_tokenizer(folder)
            self._model = AutoModel.from_pretrained(folder, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            reason = why_unloadable(error)
            raise Unloadable(f"algorithm.embedder cannot be loaded: {reason}") from error
        self._lock = threading.Lock()
        # A group's rollouts meet the same situations.
        self.embed = lru_cache(_CACHED)(self._embed)
        # Of equal scores the newest is first.
        self._tips = sorted(memory.tips, key=lambda tip: tip.score)[::-1]
        self._keys = torch.stack([self.embed(tip.situation) for tip in self._tips])

    def __call__(self, situation: str) -> list[str]:
        with self._lock:
            is_near = (self._keys @ self.embed(situation)) > self._retrieval.min_similarity
        near = (tip.text for tip, fits in zip(self._tips, is_near.tolist(), strict=True) if fits)
        return list(dict.fromkeys(near))[: self._retrieval.tips_shown]

    @torch.inference_mode()
    def _embed(self, text: str) -> torch.Tensor:
        """Embeds one text alone: a batch's rounding could move a cosine across the threshold."""
        # A tokenizer refuses half a character.
        text = text.encode(errors="replace").decode()
        batch = self._tokenizer(text, truncation=True, max_length=_MOST_TOKENS, return_tensors="pt")
        states = self._model(**batch).last_hidden_state[0]
        return torch.nn.functional.normalize(states.mean(0), dim=0)
