"""The SQL agent's `task.options`."""

from typing import Annotated

from pydantic import Field

from etude.agents.sql.sandbox import Limits
from etude.config.section import Count


class Options(Limits):
    databases: Annotated[str, Field(min_length=1)]
    max_rewrites: Annotated[int, Field(ge=0)] = 1
    shown_rows: Annotated[int, Field(ge=0)] = 3
    workers: Count = 2
