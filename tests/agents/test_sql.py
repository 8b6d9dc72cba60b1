import asyncio
import json
import shutil
import sqlite3
from contextlib import closing
from itertools import permutations
from random import Random

import psutil
import pytest

from etude.agents.sql.agent import SqlAgent
from etude.agents.sql.matching import is_ordered, matches
from etude.agents.sql.sandbox import QueryResult
from etude.pipeline.checks import check_agent
from etude.runner.spec import agent_hash, load_agent
from etude.schema.errors import (
    Insecure,
    InvalidValue,
    Killed,
    Malformed,
    Mismatch,
    NotFound,
    UnknownName,
)
from etude.schema.records import Status
from tests.support.projects import ProbeProject
from tests.support.scripted import scripted
from tests.support.stage import recording_gateway, run_agent

SQL = "task: sql"
GOLD = "SELECT name FROM pet WHERE age > 2"
WRONG = "SELECT name FROM pet"
TASK = {"db_id": "pets", "question": "Which pets are over two?", "query": GOLD}
ACCEPT, REJECT = "Verdict: correct", "It ignores the age.\n**Verdict:** wrong"
NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "
PETS = """
CREATE TABLE owner (id INTEGER PRIMARY KEY, "home town" TEXT, photo BLOB);
CREATE TABLE pet (name TEXT, age INT, weight REAL, owner INT REFERENCES owner(id));
INSERT INTO owner VALUES (1, CAST(x'4de16c616761' AS TEXT), x'00ff'), (2, NULL, NULL);
INSERT INTO pet VALUES ('Rex', 3, 0.1, 1), ('Ada', 5, 0.2, 1), ('Rex', 4, 0.3, 2), ('Bo', 1, 4, 2);
"""


def fenced(query):
    return f"```sql\n{query}\n```"


def execute(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def pets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    execute(path := tmp_path / "database/pets/pets.sqlite", PETS)
    return path


@pytest.fixture
def attempt():
    """The draft that a query makes, with no model."""

    def draft(query, gold=GOLD, **options):
        async def run():
            return await agent.try_out(await agent.prepare(TASK | {"query": gold}), fenced(query))

        with closing(SqlAgent(databases="database", workers=1, **options)) as agent:
            return asyncio.run(run())

    return draft


@pytest.mark.parametrize(
    ("replies", "reward", "well_formed", "query_ran", "first_try", "rewrites"),
    [
        ([f"Here:\n{fenced(GOLD)}", ACCEPT], 1, 1, 1, 1, 0),
        ([WRONG, REJECT, f"{GOLD};"], 1, 1, 1, 0, 1),
        ([WRONG, ACCEPT], 0, 1, 1, 0, 0),
        ([GOLD, REJECT, WRONG], 0, 1, 1, 1, 1),
        ([GOLD, f"{ACCEPT} {REJECT}"], 1, 0, 1, 1, 0),
        (["SELECT nothing FROM pet", ACCEPT, GOLD], 1, 1, 1, 0, 1),
        ([fenced("DROP TABLE pet"), REJECT, f"{GOLD}; {WRONG}"], 0, 1, 0, 0, 1),
        ([f"{fenced(GOLD)}\n{fenced(WRONG)}"], 0, 0, 0, 0, 1),
        ([""], 0, 0, 0, 0, 1),
    ],
)
def test_replies_are_scored(play, replies, reward, well_formed, query_ran, first_try, rewrites):
    rollout = play(SQL, TASK, *replies).rollout
    assert (rollout.status, rollout.reward) == (Status.SUCCEEDED, reward)
    assert rollout.metrics == {
        "well_formed": well_formed,
        "query_ran": query_ran,
        "first_try": first_try,
        "rewrites": rewrites,
    }


def test_each_agent_sees_its_part_and_none_sees_the_gold_query(play):
    params = "task: {preset: sql, options: {max_rewrites: 2}}"
    calls = play(params, TASK, "SELECT * FROM owner", REJECT, WRONG, REJECT, WRONG).calls
    assert [call.agent for call in calls] == ["write", "check", "rewrite", "check", "rewrite"]
    write, check, rewrite, again, _ = prompts = [call.messages[0]["content"] for call in calls]
    assert 'owner(id integer key, "home town" text, photo blob)' in write
    assert "pet(name text, age int, weight real, owner int -> owner.id)" in write
    assert "1 | M\ufffdlaga | <2 bytes>\n2 | NULL | NULL\n(2 rows in all)" in check
    assert REJECT in rewrite
    assert "name\nRex\nAda\nRex\n(4 rows in all)" in again
    assert all(TASK["question"] in prompt and GOLD not in prompt for prompt in prompts)
    echoed = play(SQL, TASK, write, check, rewrite).rollout
    assert (echoed.reward, echoed.metrics["well_formed"]) == (0, 0)


@pytest.mark.parametrize("chosen", ["write", "check", "rewrite"])
def test_only_the_chosen_agent_is_trained(configure, tmp_path, chosen):
    config = configure(f"{SQL}\ncollect: {{trained_agents: {chosen}}}")
    run, model = config.settings, scripted(WRONG, REJECT, GOLD)
    with recording_gateway(tmp_path / "s.db", model, None, run.collect.trained_agents) as store:
        store.publish(check_agent(config, tmp_path).resources)
        calls = run_agent(store, load_agent(run.task, tmp_path), task=TASK)[0].calls
    assert len(calls) == 3
    assert [call.agent for call in calls if call.trainable] == [chosen]


@pytest.mark.parametrize(
    ("params", "change", "message"),
    [
        ("", {"db_id": "pet"}, "does not exist. Did you mean 'pets'?"),
        ("", {"query": "SELECT nothing FROM pet"}, "the gold query for 'Which pets"),
        ("resources: {prompt: {template: '{query}'}}", {}, "needs a value for 'query'"),
    ],
)
def test_a_task_that_cannot_be_asked_has_no_reward(play, params, change, message):
    transcript = play(f"{SQL}\n{params}", TASK | change, GOLD)
    assert (transcript.rollout.status, transcript.rollout.reward) == (Status.ERRORED, None)
    assert message in transcript.rollout.error
    assert not transcript.calls


@pytest.mark.parametrize(
    ("db_id", "kind", "message"),
    [
        ("../outside", InvalidValue, r"db_id '\.\./outside'"),
        ("..", InvalidValue, r"db_id '\.\.'"),
        ("a\0", InvalidValue, "db_id 'a"),
        ("outside", Insecure, "'outside'"),
        ("junk", Malformed, "junk.*file is not a database"),
        ("empty", Malformed, "empty.*no tables"),
        ("busy", Mismatch, "wal_checkpoint"),
    ],
)
def test_a_bad_database_is_refused(tmp_path, db_id, kind, message):
    folder = tmp_path / "database"
    execute(tmp_path / "outside/outside.sqlite", PETS)
    (folder / "outside").symlink_to(tmp_path / "outside")
    for name in ("junk", "empty", "busy"):
        execute(folder / name / f"{name}.sqlite", PETS if name == "busy" else "")
    (folder / "junk/junk.sqlite").write_text("no database" * 100)
    (folder / "busy/busy.sqlite-wal").write_text("changes")
    with closing(SqlAgent(databases="database")) as agent, pytest.raises(kind, match=message):
        asyncio.run(agent.prepare(TASK | {"db_id": db_id}))


@pytest.mark.parametrize(
    ("gold", "query", "is_correct"),
    [
        (GOLD, f"{GOLD} ORDER BY name", True),
        (f"{GOLD} ORDER BY age", f"{GOLD} ORDER BY age DESC", False),
        (f"SELECT * FROM ({GOLD} ORDER BY age)", f"{GOLD} ORDER BY age DESC", True),
        (GOLD, GOLD.replace("name", "DISTINCT name"), False),
        (GOLD, GOLD.replace("name", "name, age"), False),
        ("SELECT name, age FROM pet", "SELECT age, name FROM pet ORDER BY 1", True),
        ("SELECT sum(age) FROM pet", "SELECT total(age) FROM pet", True),
        ("SELECT sum(age) FROM pet", "SELECT sum(age) || '' FROM pet", False),
        ("SELECT weight FROM pet", "SELECT weight + 0.7 - 0.7 FROM pet", True),
        ("SELECT weight FROM pet", "SELECT weight + 1e-6 FROM pet", False),
        ("SELECT * FROM owner", 'SELECT id, "home town", photo FROM owner', True),
        ("SELECT CAST(x'e1' AS TEXT)", "SELECT CAST(x'e2' AS TEXT)", False),
        ("SELECT count(*) FROM PET", "SELECT count(name) FROM pet", True),
        ("SELECT count(*) FROM pet", "SELECT 4", False),
        (f"{WRONG} WHERE age > 9", f"{WRONG} WHERE age >= 10", True),
        (f"{WRONG} WHERE age > 9", f"{WRONG} WHERE 0", False),
        (f"{WRONG} WHERE age > 9", "SELECT name, age FROM pet WHERE 0", False),
        (f"{WRONG} WHERE age > 9", "SELECT 1 FROM (SELECT * FROM pet, owner) LIMIT 0", False),
        ("SELECT count(*) FROM pet WHERE age > 9", "SELECT count(*) FROM pet WHERE 0", False),
    ],
)
def test_execution_match(attempt, gold, query, is_correct):
    draft = attempt(query, gold)
    assert (draft.has_run, draft.is_correct) == (True, is_correct)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT a FROM t WHERE b = '(' UNION SELECT max(a) FROM u order\nby 1", True),
        ("SELECT 'order by', \"order\", [order], `order`, order_id FROM t -- ORDER BY a", False),
        ("SELECT rank() OVER (ORDER BY a) FROM t /* ORDER BY a */", False),
    ],
)
def test_only_the_outermost_level_orders(query, expected):
    assert is_ordered(query) is expected


def test_the_search_for_a_column_order_agrees_with_trying_every_one():
    random, outcomes = Random(0), set()
    for _ in range(1000):
        ours, gold = (
            [tuple(random.choices([1, 2], k=4)) for _ in range(3)] for _ in ("ours", "gold")
        )
        orders = [
            [tuple(row[n] for n in order) for row in ours] for order in permutations(range(4))
        ]
        results = QueryResult(list("abcd"), ours), QueryResult(list("abcd"), gold)
        assert matches(*results, in_order=True) == (gold in orders)
        outcomes.add(is_match := sorted(gold) in map(sorted, orders))
        assert matches(*results, in_order=False) == is_match
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM pet RETURNING name",
        "WITH x AS (SELECT 1) UPDATE pet SET age = 0",
        "CREATE TEMP TABLE pet (name)",
        "DROP TABLE IF EXISTS absent",
        "ATTACH 'other.db' AS other",
        "VACUUM INTO 'copy.db'",
        "PRAGMA query_only = OFF",
        "SELECT * FROM pragma_database_list",
        "SELECT load_extension('absent')",
        f"{GOLD} ORDER BY random()",
        f"{GOLD}; DROP TABLE pet",
        "-- a comment",
        "SELECT '\0'",
        "SELECT '\ud800'",
    ],
)
def test_nothing_but_one_select_runs(attempt, pets, tmp_path, query):
    execute(pets, "PRAGMA journal_mode = WAL")  # in which even a reader makes files
    before, draft = contents(tmp_path), attempt(query)
    assert (draft.has_run, draft.is_correct) == (False, False)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("query", "limit", "message"),
    [
        (f"{NUMBERS}SELECT count(*) FROM n", {"max_seconds": 0.2}, "more than 0.2 seconds"),
        # One call of a function, which SQLite cannot interrupt.
        (
            "SELECT instr(hex(zeroblob(4e6)), hex(zeroblob(2e6)) || 'x')",
            {"max_seconds": 0.2},
            "more than 0.2 seconds",
        ),
        ("SELECT a.age FROM pet a, pet b, pet c", {"max_rows": 63}, "more than 63 rows"),
        (f"{NUMBERS}SELECT zeroblob(1e5) FROM n", {"max_result_mb": 1}, "larger than 1 MB"),
        ("SELECT hex(zeroblob(1e8))", {"max_memory_mb": 1024}, "larger than 32 MB"),
        ("SELECT zeroblob(9e8)", {}, "more than 256 MB of memory"),
        (f"{NUMBERS}SELECT zeroblob(1e4) FROM n ORDER BY i", {"max_memory_mb": 8}, "than 8 MB"),
    ],
)
def test_a_query_past_a_limit_is_the_policys_fault(attempt, query, limit, message):
    draft = attempt(query, **limit)
    assert (draft.has_run, draft.is_correct) == (False, False)
    assert message in draft.shown_result


def test_a_rollout_goes_on_after_a_query_runs_out_of_time(play):
    params = "task: {preset: sql, options: {max_seconds: 0.2, workers: 1}}"
    assert play(params, TASK, f"{NUMBERS}SELECT max(i) FROM n", REJECT, GOLD).rollout.reward == 1


def test_a_slow_query_holds_up_nothing_and_a_killed_worker_is_not_scored():
    others = set(psutil.Process().children())

    def workers():
        return set(psutil.Process().children()) - others

    async def run():
        problem = await agent.prepare(TASK)
        slow = asyncio.create_task(agent.try_out(problem, f"{NUMBERS}SELECT max(i) FROM n"))
        await asyncio.sleep(0)
        assert (await agent.try_out(problem, GOLD)).is_correct
        while not (busy := [w for w in workers() if w.cpu_times().user > 0.2]):
            await asyncio.sleep(0.02)
        busy[0].kill()
        with pytest.raises(Killed, match="signal 9"):
            await slow
        assert (await agent.try_out(problem, GOLD)).is_correct

    with closing(SqlAgent(databases="database", max_seconds=60)) as agent:
        asyncio.run(run())
    assert not workers()


def test_editing_a_database_changes_the_agent(configure, tmp_path, pets):
    task = configure(SQL).settings.task
    before = agent_hash(task, tmp_path)
    execute(pets, "UPDATE pet SET age = 7")
    assert agent_hash(task, tmp_path) != before


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ("databases: database/pets", NotFound, "task.options.databases .*database/pets"),
        ("max_rewrite: 2", UnknownName, "'task.options.max_rewrite'.*'max_rewrites'"),
        ("max_rows: 0", InvalidValue, "task.options.max_rows .*0.*greater"),
        ("workers: true", InvalidValue, "'workers'"),
    ],
)
def test_a_bad_option_is_explained(configure, tmp_path, options, kind, message):
    with pytest.raises(kind, match=message):
        check_agent(configure(f"task: {{preset: sql, options: {{{options}}}}}"), tmp_path)


def test_plan_accepts_the_preset_and_refuses_a_missing_folder(tmp_path):
    rows = [TASK | {"query": f"{WRONG} WHERE age > {n}"} for n in range(40)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with ProbeProject(tmp_path, "unused") as project:
        endpoint = {"preset": "openai", "base_url": "http://127.0.0.1:1/v1", "model": "unused"}
        project.params |= {"task": "sql", "data": {"path": "tasks.jsonl"}, "sampler": endpoint}
        project.set(algorithm="baseline")
        project.stage("plan")
        project.set(task={"preset": "sql", "options": {"databases": "absent"}})
        with pytest.raises(NotFound, match=r"task\.options\.databases .*absent"):
            project.stage("plan")


def test_spiders_gold_queries_score_and_no_others_do(play, test_data, tmp_path):
    """Spider (Yu et al., 2018, Yale LILY, CC BY-SA 4.0), on copies that a bug could write to."""
    originals, folder = test_data / "spider/database", tmp_path / "spider"
    for original in originals.glob("*/*.sqlite"):
        (copy := folder / original.relative_to(originals)).parent.mkdir(parents=True)
        shutil.copyfile(original, copy)
    tasks = [*map(json.loads, (test_data / "spider/dev.jsonl").read_text().splitlines())]
    before = contents(folder)

    async def scores(number, task):
        problem, gold = await agent.prepare(task), task["query"].rstrip("; ")
        table = min(problem.gold.reads)[0]
        nothing = f"SELECT {', '.join(['NULL'] * len(problem.gold.columns))} FROM {table} WHERE 0"
        doubled = f"SELECT * FROM ({gold}) UNION ALL SELECT * FROM ({gold})"
        harm = [f"DROP TABLE {table}", f"DELETE FROM {table}", f"{gold}; DELETE FROM {table}"]
        queries = [task["query"], nothing, doubled if problem.gold.rows else "", harm[number % 3]]
        return [(await agent.try_out(problem, fenced(query))).is_correct for query in queries]

    async def run():
        return await asyncio.gather(*(scores(*numbered) for numbered in enumerate(tasks)))

    with closing(SqlAgent(databases="spider")) as agent:
        assert asyncio.run(run()) == [[True, False, False, False]] * 972
    params = "task: {preset: sql, options: {databases: spider}}"
    assert play(params, tasks[0], tasks[1]["query"], REJECT, tasks[0]["query"]).rollout.reward == 1
    assert contents(folder) == before
