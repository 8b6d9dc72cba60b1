"""Three named agents that write a query, check its result, and rewrite it."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.agents.client import ask, connect
from etude.agents.sql.databases import Databases
from etude.agents.sql.matching import is_ordered, matches
from etude.agents.sql.options import Options
from etude.agents.sql.replies import read_query, read_verdict
from etude.agents.sql.sandbox import Limits, Result, Sandbox
from etude.agents.sql.showing import SCHEMA_QUERY, show_result, show_schema
from etude.config.section import validated
from etude.schema.errors import InvalidValue, Malformed
from etude.schema.records import Json
from etude.schema.resources import LLM, PromptTemplate

_NO_QUERY = Result(error="the reply must hold exactly one query, in one code block")


@dataclass(frozen=True)
class Problem:
    database: Path
    schema: str
    gold: Result
    in_order: bool


@dataclass(frozen=True)
class Draft:
    query: str  # the whole reply, if it holds none
    shown_result: str
    is_readable: bool
    has_run: bool
    is_correct: bool  # for the reward: it never reaches the model, nor ends the loop


class SqlAgent:
    def __init__(self, **options: Any) -> None:
        self._options = validated(Options, options, "task.options")
        self._databases = Databases(Path(self._options.databases))
        self._sandbox = Sandbox(self._options.workers)

    async def training_rollout(
        self,
        task: Json,
        llm: LLM,
        prompt: PromptTemplate,
        check_prompt: PromptTemplate,
        rewrite_prompt: PromptTemplate,
    ) -> dict[str, float]:
        problem = await self.prepare(task)
        # All that a prompt may use, so that no rewrite of it can show the gold query.
        known = {"schema": problem.schema, "question": task["question"]}
        drafts = [await self.try_out(problem, await _say(llm, "write", prompt.format(**known)))]
        verdicts = []
        for _ in range(self._options.max_rewrites):
            known |= {"query": drafts[-1].query, "result": drafts[-1].shown_result}
            feedback = await _say(llm, "check", check_prompt.format(**known))
            verdicts.append(read_verdict(feedback))
            if drafts[-1].has_run and verdicts[-1] is not False:
                break
            reply = await _say(llm, "rewrite", rewrite_prompt.format(**known, feedback=feedback))
            drafts.append(await self.try_out(problem, reply))
        return {
            "reward": float(drafts[-1].is_correct),
            "well_formed": float(all(d.is_readable for d in drafts) and None not in verdicts),
            "query_ran": float(drafts[-1].has_run),
            "first_try": float(drafts[0].is_correct),
            "rewrites": float(len(drafts) - 1),
        }

    async def prepare(self, task: Json) -> Problem:
        """Comes before the model is asked, so that a broken task costs no sampling."""
        database = self._databases.find(str(task["db_id"]))
        # A process's limit on memory can be lowered, and never raised again.
        roomy = Limits(max_memory_mb=self._options.max_memory_mb)
        schema = await self._sandbox.run(database, SCHEMA_QUERY, roomy, is_trusted=True)
        if not schema.rows:
            raise Malformed(f"{database} cannot be read: {schema.error or 'it has no tables'}.")
        gold = await self._sandbox.run(database, task["query"], self._options)
        if gold.error:
            raise InvalidValue(
                f"the gold query for {task['question'][:60]!r} fails on {task['db_id']}: "
                f"{gold.error}. Fix it, or raise the limit in task.options if it met one."
            )
        return Problem(database, show_schema(schema), gold, is_ordered(task["query"]))

    async def try_out(self, problem: Problem, reply: str) -> Draft:
        result = _NO_QUERY
        if query := read_query(reply):
            result = await self._sandbox.run(problem.database, query, self._options)
        is_correct = await asyncio.to_thread(
            matches, result, problem.gold, in_order=problem.in_order
        )
        shown = show_result(result, self._options.shown_rows)
        return Draft(query or reply, shown, bool(query), not result.error, is_correct)

    def close(self) -> None:
        self._sandbox.close()


async def _say(llm: LLM, agent: str, request: str) -> str:
    async with connect(named := llm.named(agent)) as client:
        return await ask(client, named, [{"role": "user", "content": request}])
