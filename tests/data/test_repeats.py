"""Which tasks ask the same, and what becomes of known tasks when the file changes."""

import json

import pytest

from etude.config.settings import DataSettings, TaskSettings
from etude.data.questions import plain_text
from etude.data.splits import make_splits
from etude.history.folder import History
from etude.history.splits import read_split_history, record_splits, record_trained
from etude.schema.errors import NotEnoughData, UnknownName


@pytest.fixture
def history(tmp_path):
    return History(tmp_path / "history")


@pytest.fixture
def night(tmp_path, history):
    """As `plan` and then `tasks` do."""

    def split(rows, sizes=(20, 50), reads=None, slices=(), **data):
        (tmp_path / "t.json").write_text(json.dumps(list(rows)))
        task, settings = (
            TaskSettings(agent="a:a", reads=reads or {}),
            DataSettings(path="t.json", **data),
        )

        def make():
            return make_splits(
                task, settings, *sizes, tmp_path, read_split_history(history, settings), slices
            )

        record_splits(history, settings, splits := make())
        again = make()
        assert (again.tasks, again.design) == (splits.tasks, splits.design)
        return splits

    return split


def values(splits, split, field):
    return [task.fields[field] for task in splits.tasks[split]]


def ask(n):
    return f"How do I reset device {n % 200}?"


TYPED = [str, str.upper, lambda text: text.rstrip("?"), lambda text: f" “{text}”!! ", str.lower]
REPEATED = {
    "ids": lambda n: {"id": f"T{n}", "question": ask(n)},
    "timestamps": lambda n: {"when": f"2026-03-01T10:{n // 60:02}:{n % 60:02}", "Frage": ask(n)},
    "typing": lambda n: {"question": TYPED[n // 200](ask(n))},
    "other answers": lambda n: {"ticket": n, "body": ask(n), "reply": f"We did it for you on {n}"},
    "customers": lambda n: {"who": f"Customer of shop {n}", "what": ask(n)},
    "no spaces": lambda n: {"序号": n, "问题": f"如何重置这台设备{n % 200}" + "\uff1f" * (n % 3)},
    "conversations": lambda n: {
        "messages": [{"role": "user", "content": ask(n)}, {"role": "assistant", "content": str(n)}]
    },
    "other passages": lambda n: {"query": ask(n), "context": f"Found on page {n}"},
    "both sides of a chat": lambda n: {
        "agent_message": f"Did you try {n}?",
        "user_message": ask(n),
    },
    "what was retrieved": lambda n: {"retrieved_context": f"See page no {n}", "user_input": ask(n)},
    "a company": lambda n: {"company": f"Acme Widgets Ltd {n}", "wish": f"reset my box {n % 200}"},
    "two words": lambda n: {"ticket": f"T-{n}", "term": f"reset box{n % 200}"},
    "a logged request": lambda n: {
        "request": {"user": n, "body": {"messages": [{"role": "user", "content": ask(n)}]}}
    },
    "nested": lambda n: {"data": {"uuid": n, "prompt": ask(n)}},
    "numbers": lambda n: {"id": n, "a": n % 200, "b": 7},
}


@pytest.mark.parametrize("kind", REPEATED)
def test_a_repeated_question_is_on_one_side_only(night, kind):
    rows = [REPEATED[kind](n) for n in range(1000)]
    number = {json.dumps(row, sort_keys=True): n % 200 for n, row in enumerate(rows)}
    splits = night(rows)
    asked = {
        split: {number[json.dumps(task.fields, sort_keys=True)] for task in tasks}
        for split, tasks in splits.tasks.items()
    }
    assert {split: len(found) for split, found in asked.items()} == {
        "test": 50,
        "val": 20,
        "train": 130,
    }
    assert len(splits.tasks["train"]) == 650
    assert ": 800. The first is " in splits.repeats[-1]


DISTINCT = {
    "a label of many words": lambda n: {"text": f"word{n}", "intent": f"card about to {n % 77}"},
    "one question on many texts": lambda n: {
        "question": "Is it spam?",
        "mail": f"Buy our pill {n}",
    },
    "one passage": lambda n: {"context": f"Once upon a time {n % 40}", "question": f"Who {n}?"},
    "a template": lambda n: {"instruction": "Add these two numbers.", "a": n % 25, "b": n // 25},
    "an id to look up": lambda n: {"id": n, "question": "Settle this claim.", "kind": n % 3},
    "operators": lambda n: {"question": f"What is {n // 5}{'+-*/.'[n % 5]}3?"},
    "punctuation alone": lambda n: {"input": f"{n:b}".translate({48: ".", 49: "-"})},
}


@pytest.mark.parametrize("kind", DISTINCT)
def test_tasks_that_only_share_something_are_no_repeats(night, kind):
    splits = night(map(DISTINCT[kind], range(500)))
    assert (splits.repeats, splits.unused, splits.duplicates) == ([], 0, 0)


def test_programs_that_differ_in_indentation_are_both_kept(night):
    rows = ({"code": f"if a{n // 2}:\n  b\n{'  ' * (n % 2)}c"} for n in range(400))
    assert night(rows).duplicates == 0


def test_numbers_keep_their_signs_and_points():
    texts = ["take 1.5", "take 15", "take -15", "take 1-5", "take 1:5"]
    assert len(set(map(plain_text, texts))) == len(texts)


def test_a_question_that_is_repeated_very_often_is_still_one(night):
    splits = night(
        {"question": ask(n), "address": f"{n} Long Street, Some Town"} for n in range(2400)
    )
    assert not {*values(splits, "test", "question")} & {*values(splits, "train", "question")}


def test_a_promotion_changes_no_split_though_families_share_questions(night, history):
    rows = [
        {"shop": n // 5, "question": ask(n % 30) if n % 5 == 0 else f"Q {n}?"} for n in range(999)
    ]
    before = night(rows, split_by="shop")
    record_trained(history, [task.task_id for task in before.tasks["train"]])
    assert night(rows, split_by="shop").tasks == before.tasks


def test_a_row_that_is_reworded_is_known_by_its_id_unless_ids_are_reused(night, history):
    before = night(map(first, range(200)))
    record_trained(history, [task.task_id for task in before.tasks["train"]])
    after = night(first(n) | {"question": "Re: " * (n % 2) + ask(n)} for n in range(200))
    assert not {*values(after, "test", "id")} & {*values(before, "train", "id")}
    other = night({"id": n, "question": f"Is box {n} sold?", "answer": "no"} for n in range(200))
    assert {*values(other, "test", "id")} & {*values(before, "train", "id")}


def test_what_was_drawn_for_small_slices_never_tilts_a_later_sample(night, history):
    def rows(day):
        for n in range(2000):
            yield {
                "question": f"Q {n}?",
                "product": n % 200 if n % 10 == 0 else "main",
                "at": day + n,
            }

    for day, size, seed in [(0, 100, 0), (1, 100, 0), (1, 200, 0), (1, 200, 1)]:
        splits = night(rows(day), (100, size), seed=seed)
        even = splits.design.even({t.task_id: t.fields["product"] for t in splits.tasks["test"]})
        for products in ([*even.values()], values(splits, "val", "product")):
            assert products.count("main") / len(products) == pytest.approx(0.9, abs=0.05)
        history.count_try(
            str((day, size, seed)), "v", splits.design.counted(splits.tasks["test"]), anew=True
        )


def test_an_id_that_the_agent_reads_hides_no_repeat(night):
    rows = ({"ticket": f"T-{n}", "question": ask(n)} for n in range(1000))
    assert night(rows, reads={"ticket": "text", "question": "text"}).unused == 4 * 70


def test_too_few_questions_are_refused_with_the_way_out(night):
    rows = [{"question": ask(n % 50), "account": n} for n in range(1000)]
    with pytest.raises(NotEnoughData, match=r"\b50 .*question.*task\.reads"):
        night(rows)
    assert not night(rows, reads={"question": "text", "account": "any"}).unused


def test_repeats_across_families_stay_apart_too(night):
    rows = [{"question": ask(n), "shop": n // 3} for n in range(900)]
    splits = night(rows, (10, 20), split_by="shop")
    for field in ("question", "shop"):
        assert not {*values(splits, "test", field)} & {*values(splits, "train", field)}


def test_repeats_in_a_test_file_count_as_one_and_are_not_trained_on(night, tmp_path):
    tests = [{"id": f"x{n}", "question": ask(n % 10).upper()} for n in range(30)]
    (tmp_path / "test.json").write_text(json.dumps(tests))
    splits = night(({"id": n, "question": ask(n)} for n in range(200)), test_path="test.json")
    clusters = splits.design.clusters({task.task_id: 0 for task in splits.tasks["test"]})
    assert [len(cluster) for cluster in clusters] == [3] * 10
    assert len(splits.tasks["train"]) == 170


def test_a_generators_repeats_are_not_trained_on(tmp_path):
    (tmp_path / "repeating.py").write_text(
        "def tasks(split, seed):\n"
        "    return ({'id': f'{split}{n}', 'question': f'Q{n}'} for n in range(999))\n"
    )
    task = TaskSettings(agent="a:a", generator="repeating.py:tasks")
    splits = make_splits(task, DataSettings(generated_tasks=100), 30, 20, tmp_path)
    asked = [set(values(splits, split, "question")) for split in ("test", "val", "train")]
    assert (sum(map(len, asked)), len(set().union(*asked))) == (100, 100)


def first(n):
    return {"id": n, "question": ask(n), "answer": f"a{n % 7}"}


EDITS = {
    "added": lambda n: first(n) | {"source": "crm"},
    "added, and likelier to be the question": lambda n: first(n) | {"context": f"Seen on day {n}"},
    "removed": lambda n: {"question": ask(n), "answer": f"a{n % 7}"},
    "the question removed": lambda n: {"id": n, "answer": f"a{n % 7}"},
    "renamed": lambda n: {"id": n, "q": ask(n), "a": f"a{n % 7}"},
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_task_keeps_its_id_and_its_split_when_columns_change(night, edit):
    before, after = (night(map(row, range(200))) for row in (first, EDITS[edit]))
    for split, tasks in before.tasks.items():
        assert [task.task_id for task in after.tasks[split]] == [task.task_id for task in tasks]
    assert "newly added" not in {found.value for found in after.design.slices}


def test_under_new_ids_a_question_is_still_trained_on_and_tried(night, history):
    before = night(map(first, range(200)))
    record_trained(history, [task.task_id for task in before.tasks["train"]])
    for number in (1, 2, 3):
        rows = [{"ticket": f"{number}-{n}", "Query": ask(n).upper()} for n in range(200)]
        # A new seed takes the questions that were neither.
        after = night(rows, (10, 20) if number == 3 else (20, 50), seed=number // 3)
        asked = {text.upper() for text in values(before, "train", "question")}
        assert not asked & {*values(after, "test", "Query"), *values(after, "val", "Query")}
        counted = after.design.counted(after.tasks["test"])
        assert history.count_try(str(number), "v", counted, anew=True) == (
            1 if number == 3 else number
        )


def test_the_test_follows_a_growing_file_though_all_else_was_trained_on(night, history):
    for size, shares in [(100, [40]), (400, [10, 30]), (800, [5, 15, 20])]:
        splits = night(({"n": n} for n in range(size)), (10, 40))
        even = splits.design.even({t.task_id: t.fields["n"] for t in splits.tasks["test"]}).values()
        parts = [(0, 100), (100, 400), (400, 800)][: len(shares)]
        assert [sum(low <= n < high for n in even) for low, high in parts] == shares
        trained = history.read("splits.json").get("trained", [])
        assert not {task.task_id for task in splits.tasks["test"]} & {*trained}
        record_trained(history, [task.task_id for task in splits.tasks["train"]])


def sizes_of(splits):
    return {(found.field, found.value): len(found.task_ids) for found in splits.design.slices}


def test_a_few_new_tasks_are_a_slice_and_enough_of_them_are_tested(night):
    night({"n": n} for n in range(2000))
    splits = night({"n": n} for n in range(2030))
    assert sizes_of(splits)["tasks", "newly added"] == 12
    assert sum(n >= 2000 for n in values(splits, "test", "n")) == 12


def test_fields_with_few_values_are_slices_and_others_once_named(night):
    rows = [
        {
            "n": n,
            "kind": "Rare" if n % 20 == 0 else ["common", "COMMON "][n % 2],
            "tags": ["a"] * (n % 2) + ["b"] * (n % 3 == 0),
            "metadata": {"shop": n % 40},
        }
        for n in range(2000)
    ]
    sizes = sizes_of(night(rows))
    assert {*sizes} == {
        ("kind", "rare"),
        ("kind", "common"),
        *(("tags", v) for v in ("a", "b", "(none)")),
    }
    assert min(sizes.values()) == 25
    named = sizes_of(night(rows, slices=["shop"]))
    assert min(named["metadata.shop", str(shop)] for shop in range(40)) >= 12
    with pytest.raises(UnknownName, match=r"'knd'.*evaluate\.slices.*'kind'"):
        night(rows, slices=["knd"])


def test_a_few_large_families_are_trained_on_and_counted_as_untested(night):
    rows = [{"n": n, "shop": n // 100 if n < 200 else n} for n in range(1000)]
    for seed in range(5):
        splits = night(rows, (100, 200), split_by="shop", seed=seed)
        assert (splits.design.largest_family, splits.design.untested_share) == (1, 0.2)
        assert {0, 1} <= {*values(splits, "train", "shop")}
