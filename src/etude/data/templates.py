"""Prompt templates, from the settings or from files."""

import re
from pathlib import Path

from etude.config.references import passed
from etude.config.settings import TemplateSettings
from etude.data.files import read_text
from etude.schema.errors import InputError
from etude.schema.resources import PromptTemplate


def read_template(source: TemplateSettings, root: Path) -> PromptTemplate:
    if source.file is None:
        return PromptTemplate(str(source.template), source.engine)
    if isinstance(given := passed(source.file), PromptTemplate):
        return given
    path = root / Path(source.file).expanduser()
    try:
        # The prompt must not depend on which system's editor saved it.
        text = re.sub(r"\r\n?", "\n", read_text(path)).removesuffix("\n")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if not text.strip():
        raise InputError(f"{path} is empty. Write the prompt in it.")
    return PromptTemplate(text, source.engine)
