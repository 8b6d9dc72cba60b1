"""Prompt templates, from the settings or from files."""

from pathlib import Path

from etude.config.references import passed
from etude.config.settings import PromptSettings
from etude.schema.errors import MissingValue
from etude.schema.resources import PromptTemplate
from etude.schema.text import read_text


def read_template(source: PromptSettings, root: Path) -> PromptTemplate:
    if source.file is None:
        return PromptTemplate(str(source.template), source.engine)
    if isinstance(given := passed(source.file), PromptTemplate):
        return given
    path = root / Path(source.file).expanduser()
    if not (text := read_text(path).removesuffix("\n")).strip():
        raise MissingValue(f"{path} is empty. Write the prompt in it.")
    return PromptTemplate(text, source.engine)
