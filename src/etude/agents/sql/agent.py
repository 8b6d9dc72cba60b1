"""The SQL agent and its options."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from etude.agents.client import ask, connect
from etude.agents.sql import prompts
from etude.agents.sql.matching import is_ordered, matches
from etude.agents.sql.sandbox import DatabaseFolder, QueryLimits, QueryResult, SqlSandbox
from etude.config.section import Count, validated
from etude.schema.errors import InvalidValue, Malformed
from etude.schema.records import Json
from etude.schema.resources import LLM, PromptTemplate

_NO_QUERY = QueryResult(error="the reply must hold exactly one query, in one code block")


class SqlOptions(QueryLimits):
    """The SQL agent's `task.options`."""

    databases: Annotated[str, Field(min_length=1)]
    max_rewrites: Annotated[int, Field(ge=0)] = 1
    shown_rows: Annotated[int, Field(ge=0)] = 3
    workers: Count = 2


@dataclass(frozen=True)
class PreparedTask:
    """A task's database, its schema as text, and the gold query's result."""

    database: Path
    schema: str
    gold: QueryResult
    in_order: bool


@dataclass(frozen=True)
class QueryDraft:
    """A query that the model wrote, and how it fared."""

    query: str  # the whole reply, if it holds none
    shown_result: str
    is_readable: bool
    has_run: bool
    is_correct: bool  # for the reward: it never reaches the model, nor ends the loop


class SqlAgent:
    """Three named agents that write a query, check its result, and rewrite it."""

    def __init__(self, **options: Any) -> None:
        self._options = validated(SqlOptions, options, "task.options")
        self._databases = DatabaseFolder(Path(self._options.databases))
        self._sandbox = SqlSandbox(self._options.workers)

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
            verdicts.append(prompts.read_verdict(feedback))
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

    async def prepare(self, task: Json) -> PreparedTask:
        """Runs the gold query before the model is asked, so a broken task costs no sampling."""
        database = self._databases.find(str(task["db_id"]))
        # A process's limit on memory can be lowered, and never raised again.
        roomy = QueryLimits(max_memory_mb=self._options.max_memory_mb)
        schema = await self._sandbox.run(database, prompts.SCHEMA_QUERY, roomy, is_trusted=True)
        if not schema.rows:
            raise Malformed(f"{database} cannot be read: {schema.error or 'it has no tables'}.")
        gold = await self._sandbox.run(database, task["query"], self._options)
        if gold.error:
            raise InvalidValue(
                f"the gold query for {task['question'][:60]!r} fails on {task['db_id']}: "
                f"{gold.error}. Fix it, or raise the limit in task.options if it met one."
            )
        shown = prompts.format_schema(schema)
        return PreparedTask(database, shown, gold, is_ordered(task["query"]))

    async def try_out(self, problem: PreparedTask, reply: str) -> QueryDraft:
        result = _NO_QUERY
        if query := prompts.read_query(reply):
            result = await self._sandbox.run(problem.database, query, self._options)
        gold, in_order = problem.gold, problem.in_order
        is_correct = await asyncio.to_thread(matches, result, gold, in_order=in_order)
        shown = prompts.format_result(result, self._options.shown_rows)
        return QueryDraft(query or reply, shown, bool(query), not result.error, is_correct)

    def close(self) -> None:
        self._sandbox.close()


async def _say(llm: LLM, agent: str, request: str) -> str:
    async with connect(named := llm.named(agent)) as client:
        return await ask(client, named, [{"role": "user", "content": request}])
