"""Finding tips with the real all-MiniLM-L6-v2."""

from pathlib import Path

import pytest

from etude.config.components import AlgorithmSettings
from etude.engines.retriever import Retriever
from etude.schema.version import Memory, Tip, TipRetrieval

LOVELY, SUNNY, STADIUM = (
    "The weather is lovely today.",
    "It's so sunny outside!",
    "He drove to the stadium.",
)


def retriever(tips):
    usual = AlgorithmSettings.of(name="empo2")
    retrieval = TipRetrieval(usual.embedder, "main", usual.min_similarity, usual.tips_shown)
    return Retriever(Memory(retrieval, tips=[Tip(*tip, "") for tip in tips]), Path())


def test_the_cosines_are_those_in_sentence_transformers_own_manual():
    lovely, sunny, stadium = map(retriever([("", "", 0)]).embed, (LOVELY, SUNNY, STADIUM))
    cosines = [float(lovely @ sunny), float(lovely @ stadium), float(sunny @ stadium)]
    assert cosines == pytest.approx([0.6660, 0.1046, 0.1411], abs=1e-4)


def test_the_ten_best_of_the_near_tips_are_found_each_once():
    near = [(f"tip {score}", SUNNY, score) for score in (5, 0, 11, 3, 8, 1, 9, 2, 7, 4, 10, 6)]
    find = retriever([("far", STADIUM, 99), *near, ("tip 11", LOVELY, 11), ("newer", SUNNY, 10)])
    assert find(LOVELY) == ["tip 11", "newer", *(f"tip {score}" for score in range(10, 2, -1))]
    assert find("SELECT \ud800 FROM " * 999) == []
