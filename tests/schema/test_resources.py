import pytest
from jinja2.exceptions import SecurityError

from etude import PromptTemplate
from etude.schema.errors import Malformed, MissingValue


@pytest.mark.parametrize(("engine", "text"), [("f-string", "<{q}>"), ("jinja", "<{{ q }}>")])
def test_a_value_is_never_read_as_a_template(engine, text):
    template = PromptTemplate(text, engine)
    assert template.variables == {"q"}
    assert template.format(q="{x} {{ 1 + 1 }}", unused=0) == "<{x} {{ 1 + 1 }}>"


@pytest.mark.parametrize("text", ["{q.__class__}", "{q[0]}", "{q:{r.x}}", "{}", '{"a": 1}', "{"])
def test_an_f_string_takes_plain_names_only(text):
    with pytest.raises(Malformed, match="literal braces"):
        PromptTemplate(text)


def test_jinja_is_sandboxed():
    with pytest.raises(SecurityError):
        PromptTemplate("{{ q.__class__.__mro__ }}", "jinja").format(q="")


def test_a_missing_value_is_named():
    with pytest.raises(MissingValue, match=r"'question'.*'Question'"):
        PromptTemplate("{question}").format(Question="?")
