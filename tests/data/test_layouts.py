"""A table as people lay it out gives the clean one's tasks, or a message that names the cause."""

import csv

import openpyxl
import pytest

from etude.data.files import read_file
from etude.schema.errors import Ambiguous, Malformed

BODY = [["What is one and one?", 2], ["Add two, then two.", 4], ["And five and six?", 11]]
HEADERS = [["question", "answer"], ["Frage", "Richtig?"]]
FORMS = ["xlsx", "csv", "txt"]


def values(path):
    return [row.values for row in read_file(path)]


def read_text(folder, text, name="t.csv"):
    (folder / name).write_text(text)
    return values(folder / name)


def read_sheet(folder, form, rows, merges=()):
    """As a workbook, or as the text that Excel saves from it, with every line padded."""
    path = folder / f"t.{form}"
    if form == "xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append([None if cell == "" else cell for cell in row])
        for cells in merges:
            book.active.merge_cells(cells)
        book.save(path)
    else:
        width = max(map(len, rows))
        with path.open("w", newline="", encoding="utf-16" if form == "txt" else "utf-8") as file:
            writer = csv.writer(file, delimiter="\t" if form == "txt" else ",")
            writer.writerows([*row, *[""] * (width - len(row))] for row in rows)
    return values(path)


def tasks(header, body=BODY):
    names = [name.lower().replace(" ", "_") for name in header]
    return [dict(zip(names, map(str, row), strict=True)) for row in body]


ABOVE = {
    "a title": [["Tasks, March 2026"]],
    "titles and a gap": [["Tasks"], ["For the spring term, all classes."], []],
    "a title in the middle": [["", "Tasks"], []],
    "details": [["Tasks"], ["Author:", "Ann"], ["Exported:", "2026-03-01"], []],
    "details with no gap": [["Author:", "Ann"]],
    "a title and a far date": [["Tasks", "", "", "March 2026"], []],
    "a question for a title": [["Can it add?"]],
}
BELOW = {
    "totals": [["Total", 17]],
    "totals after a gap": [[], ["Grand total:", 17]],
    "totals with no label": [["", 17]],
    "totals, a mean and a count": [["TOTAL", 17], ["Average", 5.7], ["Total tasks", 3]],
    "totals and notes": [["Summe", 17], [], ["Checked twice."], ["Source: the textbook"]],
    "a note with no gap": [["* Answers are whole numbers."]],
    "a signature": [[], ["Prepared by:", "Ann"]],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("header", HEADERS, ids=str)
@pytest.mark.parametrize("layout", [*ABOVE, *BELOW])
def test_what_stands_around_a_table_is_left_out_aloud(tmp_path, caplog, form, header, layout):
    rows = [*ABOVE.get(layout, []), header, *BODY, *BELOW.get(layout, [])]
    assert read_sheet(tmp_path, form, rows) == tasks(header)
    assert "left out" in caplog.text
    with_margins = [[], [], *(["", "", *row] for row in rows)]
    assert read_sheet(tmp_path, form, with_margins) == tasks(header)


@pytest.mark.parametrize(
    "title",
    [
        "Tasks, March 2026",
        "Tasks, March, 2026",
        "Tasks,March 2026",
        "tasks",
        "Question bank, spring\nMade by Ann, Bo and Cy\n",
        "# Exported: 2026-03-01\n# Source: a, b",
        "Author,Ann\nDate,2026-03-01\n",
    ],
)
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("header", [["question", "answer"], ["Question", "Correct?"]], ids=str)
def test_a_typed_title_may_hold_separators(tmp_path, title, separator, header):
    body = [["One and one?", 2], ["Two and two?", 4]]
    table = "".join(f"{a}{separator}{b}\n" for a, b in [header, *body])
    assert read_text(tmp_path, f"{title}\n{table}") == tasks(header, body)


@pytest.mark.parametrize("form", FORMS)
def test_a_table_of_one_column_may_have_a_title_and_a_note(tmp_path, form):
    body = [row[:1] for row in BODY]
    rows = [["Tasks, March"], [], ["Question"], *body, [], ["Source: the textbook"]]
    assert read_sheet(tmp_path, form, rows) == tasks(["question"], body)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("upper", "lower", "merges", "names"),
    [
        (["Input", "", "Output"], ["id", "question", "answer"], ["A1:B1"], "id question answer"),
        (["Nr", "Aufgabe", ""], ["", "Frage", "Wert"], ["A1:A2", "B1:C1"], "nr frage wert"),
        (["id", "question", "answer"], [], ["A1:A2", "B1:B2", "C1:C2"], "id question answer"),
        (["In", "", "Out"], ["id", "text", "text"], ["A1:B1"], "id in_text out_text"),
        (["id", "question", "answer"], ["", "", "(cm)"], [], "id question answer"),
    ],
)
def test_a_header_may_have_two_rows(tmp_path, form, upper, lower, merges, names):
    body = [[number, *row] for number, row in enumerate(BODY, 1)]
    assert read_sheet(tmp_path, form, [upper, lower, *body], merges) == tasks(names.split(), body)


@pytest.mark.parametrize("form", FORMS)
def test_a_short_task_is_not_taken_for_a_third_row_of_the_header(tmp_path, form):
    body = [["Which?", "x", "y", "A"], ["And now?", "u", "v", "B"]]
    rows = [["question", "Options", "", "answer"], ["", "A", "B"], *body]
    expected = tasks(["question", "a", "b", "answer"], body)
    assert read_sheet(tmp_path, form, rows, ["A1:A2", "B1:C1", "D1:D2"]) == expected


def test_a_merged_cell_gives_its_value_to_each_task_that_it_covers(tmp_path, caplog):
    header = ["topic", "question", "answer"]
    rows = [["Tasks"], header, ["sums", *BODY[0]], ["", *BODY[1]], ["Harder"], ["more", *BODY[2]]]
    body = [[topic, *row] for topic, row in zip(["sums", "sums", "more"], BODY, strict=True)]
    assert read_sheet(tmp_path, "xlsx", rows, ["A1:C1", "A3:A4", "A5:C5"]) == tasks(header, body)
    assert "row 5 is taken for a note or a heading" in caplog.text
    read_sheet(tmp_path, "csv", [*rows[:4], rows[5]])
    assert "'topic' is empty in 1 of 3 tasks. If its cells were merged" in caplog.text


@pytest.mark.parametrize("form", FORMS)
def test_a_column_may_be_two_cells_wide(tmp_path, form):
    rows = [[left, "", right] for left, right in [HEADERS[0], *BODY]]
    merges = [f"A{n}:B{n}" for n in range(1, 5)]
    assert read_sheet(tmp_path, form, rows, merges) == tasks(HEADERS[0])


def test_a_formula_makes_a_row_of_totals_whatever_its_label(tmp_path):
    rows = [["=TODAY()"], HEADERS[0], *BODY, ["Yhteensä", "=SUM(B3:B5)"]]
    assert read_sheet(tmp_path, "xlsx", rows) == tasks(HEADERS[0])


def test_subtotals_are_left_out(tmp_path):
    rows = [HEADERS[0], *BODY[:2], ["Sums Total", 6], BODY[2], ["Subtotal", 11], ["Total", 17]]
    assert read_sheet(tmp_path, "csv", rows) == tasks(HEADERS[0])


def test_a_sheet_of_notes_is_not_taken_for_the_tasks(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Exported on Monday"])
    sheet = book.create_sheet("Sums")
    for row in [HEADERS[1], *BODY]:
        sheet.append(row)
    book.save(tmp_path / "t.xlsm")
    assert values(tmp_path / "t.xlsm") == tasks(HEADERS[1])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "task",
    [
        ["Total of 8 and 9?", 17],
        ["Total the numbers 8 and 9.", 17],
        ["Total of 8 and 9", 17],
        ["Total cost", 3],
        ["Total?", 17],
        ["Total", "a sum"],
        ["Note: x is 3. What is x and one?", 4],
        ["# of legs on a dog", 4],
        ["What has no answer yet?", ""],
        ["Hello", "Hi"],
    ],
    ids=str,
)
def test_a_task_is_kept_wherever_it_stands(tmp_path, caplog, form, task):
    for body in ([task, *BODY], [*BODY[:2], task, BODY[2]], [*BODY, task]):
        assert read_sheet(tmp_path, form, [HEADERS[0], *body]) == tasks(HEADERS[0], body)
    assert not caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "word,translation\ncat,chat\ndog,\ntotal,somme\nanswer,réponse\n",
        "op,a,b\nsum,1,2\nsum,2,3\nsum,3,5\n",
        "instruction,input\nWrite a poem.,\nSing.,\nShorten this.,A long text\nTell a joke.,\n",
        "land,2025,2026\nPeru,1,2\nChad,3,4\n",
        "code\na=1;b=2\nc=3;d=4\n",
        "expr,value\n(1+2),(3)\n1+1,2\n2+2,4\n",
        "code,notes\n(a),\nb,checked\nc,\n",
        "from,grade\nassistant,correct\nbot,wrong\nbot,late\nbot,wrong\nassistant,wrong\n",
    ],
)
def test_a_plain_table_is_read_as_csv_reads_it(tmp_path, caplog, text):
    assert read_text(tmp_path, text) == list(csv.DictReader(text.splitlines()))
    assert not caplog.text


@pytest.mark.parametrize(
    "ticket",
    [
        "cancel order",
        "**Urgent** my card was stolen today",
        "#fail this app is the worst of all",
        "# add two\ndef f(a): return a",
        "```python\nx = 1 + 2\n```",
    ],
)
def test_a_task_that_lacks_its_label_is_no_note(tmp_path, caplog, ticket):
    texts = ["refund please", "hello", *(f"Order {n} has not come." for n in range(6))]
    body = [[text, "shop"] for text in texts]
    body.insert(4, [ticket, ""])
    header = ["ticket", "queue"]
    assert read_sheet(tmp_path, "csv", [header, *body]) == tasks(header, body)
    assert ("line 6 has one value only" in caplog.text) == (ticket == "cancel order")


def test_the_index_that_pandas_writes_is_a_column(tmp_path):
    assert read_text(tmp_path, ",a,b\nx,cat,chat\ny,dog,chien\n") == [
        {"column_1": "x", "a": "cat", "b": "chat"},
        {"column_1": "y", "a": "dog", "b": "chien"},
    ]


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("Wörter, März\nWort,Bedeutung\nHund,dog\n", Ambiguous, "line 1 .*title.*header"),
        ("Aufgaben,März\nFrage,Wert\nWas ist 1?,1\nWas ist 2?,2\n", Ambiguous, "line 1 .*title"),
        (
            "Tasks,March 2026\nMail,Team\nIt is late.,shop\nI pay.,bank\n",
            Ambiguous,
            "line 1 .*title",
        ),
        ("Eval set,v2\n\nMail,Team\nIt is late.,shop\nI pay.,bank\n", Ambiguous, "line 1 .*title"),
        ("What is one?,1\nWhat is two?,2\n", Ambiguous, "line 1 .*task"),
        ("word,length\ncat,3\nbird,4\ntotal,5\n", Ambiguous, "line 4 .*totals"),
        ("q,a\nWhat is one?,1\nWhat is two?,2\nTotal cost,3\n", Ambiguous, "line 4 .*row"),
        ("q,a\nWhat is one?,1\nAlgebra,\nWhat is two?,2\n", Ambiguous, "line 3 .*note"),
        ("q,a\nWhat is one?,1\nWhat is two?,2\nAll were checked.,\n", Ambiguous, "line 4 "),
        ("question,answer\nWhy?,1\n\nprompt,label\nHow?,2\n", Ambiguous, "line 4 .*second table"),
        ('{"question": "Why?", "answer": 1}\n', Malformed, r"\.jsonl"),
    ],
)
def test_a_layout_that_can_be_read_two_ways_is_refused(tmp_path, text, kind, message):
    with pytest.raises(kind, match=message):
        read_text(tmp_path, text)


@pytest.mark.parametrize("first", ['"One" and one?', '"One and one?', '"One" and "one"'])
def test_a_quote_between_tabs_may_be_text(tmp_path, first):
    body = [[first, 2], ["Two, and two?", 4]]
    text = "".join(f"{a}\t{b}\n" for a, b in [HEADERS[0], *body])
    assert read_text(tmp_path, text, "t.tsv") == tasks(HEADERS[0], body)


def test_two_stray_quotes_do_not_join_tasks_in_silence(tmp_path):
    with pytest.raises(Ambiguous, match="line 2:"):
        read_text(tmp_path, 'question\tanswer\n"One\t1\nA foot is 12"\t2\n', "t.tsv")


@pytest.mark.parametrize("more", [[], ["other words here"]])
def test_a_word_above_phrases_names_the_only_column(tmp_path, more):
    (path := tmp_path / "t.csv").write_text("\n".join(["Body", "some text", *more]))
    assert [row.values for row in read_file(path)] == [{"body": t} for t in ["some text", *more]]
