"""A new algorithm is one file and one line of the registry, and no other file knows its name."""

import ast
import re

import pytest

import etude
from etude.algorithms.registry import ALGORITHMS
from etude.config.components import AlgorithmSettings
from etude.schema.errors import InvalidValue, UnknownName
from etude.schema.version import Version
from tests.support.projects import REPOSITORY


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "reinforce", "tests.algorithms.toy_algorithm:Reinforce")


def test_a_toy_algorithm_trains_through_the_stages(registered, project):
    project.set(algorithm={"preset": "reinforce", "bar": 0.25}, collect={"group_size": 1})
    project.prepare()
    project.make("v1")
    rollouts, _, samples = etude.load("v1", project=project.root)
    assert [row[-1] for row in samples.advantages] == pytest.approx([*(rollouts.reward - 0.25)])
    before, after = (Version.read(project.files.checkpoint(name)) for name in ("v0", "v1"))
    assert (after.step, after.weights_id != before.weights_id) == (4, True)


@pytest.mark.parametrize(
    ("algorithm", "kind", "facts"),
    [
        ({"preset": "reinforce", "baar": 1}, UnknownName, "algorithm.baar.*'bar'"),
        ({"preset": "reinforce", "bar": "high"}, InvalidValue, "algorithm.bar.*'high'"),
        ({"preset": "reinforce", "beta": 1}, InvalidValue, "`beta`.*dpo.*reinforce"),
        ({"preset": "grpo", "bar": 1}, InvalidValue, "`bar`.*reinforce.*grpo"),
        ({"name": "reinfroce"}, InvalidValue, r"algorithm.name.*'reinforce'\?$"),
    ],
)
def test_its_keys_are_checked_as_any_others(registered, project, algorithm, kind, facts):
    project.set(algorithm=algorithm)
    with pytest.raises(kind, match=rf"params.yaml, line \d+: .*{facts}"):
        project.stage("plan")


@pytest.mark.parametrize("name", ALGORITHMS)
def test_settings_that_were_stored_with_every_algorithms_keys_are_read(name):
    stored = AlgorithmSettings.all_keys()(name=name).model_dump()
    assert stored.keys() >= {"beam", "beta", "gamma", "tips_share"}
    assert AlgorithmSettings.of(**stored) == AlgorithmSettings.of(name=name)


def name_tests(code):
    """The lines that compare a `name`, or anything of an algorithm's, with an algorithm's name."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Compare | ast.Match):
            subject = ast.unparse(node.left if isinstance(node, ast.Compare) else node.subject)
            keys = {part.slice for part in ast.walk(node) if isinstance(part, ast.Subscript)}
            parts = set(ast.walk(node)) - keys
            words = {part.value for part in parts if isinstance(part, ast.Constant)}
            # verl's `adv_estimator` names an estimator, and not one of our algorithms.
            if words & ALGORITHMS.keys() and re.search(r"name|algorithm(?!\.adv_)", subject):
                yield node.lineno


def test_no_file_outside_the_algorithms_tests_a_name():
    assert [*name_tests('a.name in ("sft", "dpo")\nalgorithm == "ppo"\nkind == "sft"')] == [1, 2]
    files = [*REPOSITORY.glob("src/etude/**/*.py")]
    outside = [file for file in files if file.parent.name != "algorithms"]
    assert 0 < len(outside) < len(files)
    assert [(file, line) for file in outside for line in name_tests(file.read_bytes())] == []
