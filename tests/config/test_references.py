"""What settings take from the environment is used as its value, and dumped as its reference."""

import json
import pickle
from dataclasses import replace

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from etude.config.secrets import Redactor, concealed, restored
from etude.config.section import Section
from etude.config.settings import Settings, TaskSettings
from etude.schema.errors import InvalidValue, MissingValue, Unsupported
from etude.schema.resources import EnvAwareTemplate, PromptTemplate, from_json, to_json
from etude.schema.variables import interpolation, resolve

PASSWORD = "made-up-pass-7391"
URL = f"postgresql://app:{PASSWORD}@db.example/orders"

pytestmark = pytest.mark.usefixtures("variables")


@pytest.fixture
def variables(monkeypatch):
    monkeypatch.setattr("etude.schema.variables._read", {})
    values = {"WORD": PASSWORD, "DB": URL, "PAIR": f"[7, {PASSWORD}]", "STAGE": "live", "N": "3"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)


def with_options(composed, **options):
    return composed(yaml.safe_dump({"task": {"preset": "calculator", "options": options}})).settings


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("${oc.env:WORD}", PASSWORD),
        ("a \\${b} ${ oc.env : WORD }!", f"a ${{b}} {PASSWORD}!"),
        ("${oc.env:WORD,other}", PASSWORD),
        ("${oc.env:NOT_SET,${oc.env:WORD}}", PASSWORD),
        ([1, {2: ["${oc.env:WORD}"]}], [1, {2: [PASSWORD]}]),
        ({"api_key": "${oc.env:WORD}"}, {"api_key": PASSWORD}),
        ("${oc.decode:${oc.env:PAIR}}", [7, PASSWORD]),
        ("${oc.decode:${.pair}}", [7, PASSWORD]),
        ("${task.options.login.word}", PASSWORD),
        ("${.login}", {"user": "it's ${me}", "word": PASSWORD}),
        ("${.login.user}:${.login.word}", f"it's ${{me}}:{PASSWORD}"),
        ("${oc.env:NOT_SET,'${.login.user}, ${.login.word}'}", f"it's ${{me}}, {PASSWORD}"),
        ("${oc.select:task.options.login.word,none}", PASSWORD),
        ("${task.options.by_stage.${oc.env:STAGE}}", PASSWORD),
    ],
)
def test_an_option_has_the_value_and_its_dump_the_reference(composed, written, value):
    run = with_options(
        composed,
        it=written,
        pair="${oc.env:PAIR}",
        login={"user": "it's \\${me}", "word": "${oc.env:WORD}"},
        by_stage={"live": "${oc.env:WORD}"},
    )
    assert run.task.options["it"] == value
    assert PASSWORD not in run.model_dump_json() + json.dumps(run.model_dump())
    reread = Settings.model_validate(run.model_dump())
    assert (reread, reread.model_dump()) == (run, run.model_dump())
    assert pickle.loads(pickle.dumps(run)).model_dump() == run.model_dump()


@settings(max_examples=60, deadline=None)
@given(st.text("\\${}'\"a#", max_size=8), st.sampled_from(["", "'"]))
def test_omegaconf_reads_escaped_text_back(text, quote):
    written = interpolation(text, "#", lambda _: "${oc.env:NOT_SET,X}", quote)
    assert resolve(f"${{oc.env:NOT_SET,{written}}}" if quote else written) == text.replace("#", "X")


def test_every_section_and_version_line_keeps_references(composed):
    config = composed(
        """
        task: {command: "run --db ${oc.env:WORD}"}
        sampler: {preset: vllm, args: [--x, "${oc.env:WORD}"], base_url: "http://h/${oc.env:WORD}"}
        auxiliary_models: {judge: {base_url: "http://h/${oc.env:WORD}", model: m}}
        resources: {prompt: {template: "Say ${oc.env:WORD}"}}
        tracking: {uri: "${oc.env:DB}"}
        verl: {data: {train_files: "${oc.env:WORD}", val_files: ["${oc.env:WORD}"]}}
        versions:
          v1: {from: v0, algorithm: {preset: custom, function: "a:b", options: {x: "${oc.env:DB}"}}}
        """
    )
    line = config.versions["v1"].settings
    assert (line.data.path, line.data.val_path) == (PASSWORD, PASSWORD)
    assert line.algorithm.only("function", "options").options == {"x": URL}
    assert PASSWORD not in line.model_dump_json() + line.algorithm.only("options").model_dump_json()
    assert Settings.model_validate_json(line.model_dump_json()) == line


def test_a_number_is_a_number_and_a_new_value_changes_the_dump(composed, monkeypatch):
    text = "train: {epochs: '${oc.env:N}'}\ncollect: {tasks: '${train.epochs}'}\n"
    run = composed(text).settings
    assert (run.train.epochs, run.collect.tasks) == (3, 3)
    assert run.collect.model_dump()["tasks"] == "${oc.env:N}"
    assert composed(text).settings.model_dump() == run.model_dump()
    assert run.train.by_value() == run.train
    assert run.train.model_copy(update={"epochs": 5}).model_dump()["epochs"] == 5
    assert (
        run.train.by_value().model_dump()
        == composed("train: {epochs: 3}\n").settings.train.model_dump()
    )
    monkeypatch.setenv("N", "4")
    assert composed(text).settings.train.model_dump() != run.train.model_dump()
    assert composed(text).settings.train.model_dump(exclude={"epochs"}) == run.train.model_dump(
        exclude={"epochs"}
    )


@pytest.mark.parametrize(
    ("value", "kind", "message"),
    [(None, MissingValue, r"\bN\b"), ("many", MissingValue, "does not fit")],
)
def test_a_dump_opens_in_another_shell_and_only_the_use_fails(
    composed, monkeypatch, value, kind, message
):
    text = "trainer: {nnodes: '${oc.env:N}', name: verl, batch_tokens: 5}\n"
    saved = composed(text).settings.model_dump_json()
    monkeypatch.setenv("N", value) if value else monkeypatch.delenv("N")
    run = Settings.model_validate_json(saved)
    assert run.trainer.batch_tokens == 5
    for use in (lambda: run.trainer.nnodes, run.model_dump):
        with pytest.raises(kind, match=message):
            use()


def test_stored_text_that_looks_like_a_reference_stays_text():
    stored = {"command": "echo ${oc.env:WORD} ${", "options": {"a": "${oc.env:WORD}"}}
    assert TaskSettings.model_validate(stored).model_dump(include={*stored}) == stored
    template = {"template": "${oc.env:WORD}", "engine": "jinja"}
    assert from_json({"p": template})["p"].format() == "${oc.env:WORD}"


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("train: {lr: '${oc.env:NOT_SET}'}\n", MissingValue, "line 1: train.lr: .*NOT_SET"),
        ("train: {lr: '${oc.env:PAIR}'}\n", InvalidValue, r"train.lr .*'\$\{oc.env:PAIR\}'"),
        ("train: \"${oc.decode:'{epochs: ${oc.env:N}}'}\"\n", Unsupported, "oc.env:NAME"),
        (
            "verl: {data: {train_files: \"${oc.decode:'[${oc.env:WORD}]'}\"}}\n",
            Unsupported,
            "oc.env:NAME",
        ),
    ],
)
def test_a_refusal_names_the_variable_and_not_its_value(composed, text, kind, message):
    with pytest.raises(kind, match=message):
        composed(text)


def test_a_template_is_saved_with_references_whoever_made_it(monkeypatch):
    written = EnvAwareTemplate.of("${oc.env:STAGE} {x} ${oc.env:WORD}", "f-string")
    edited = replace(written, template=written.template + " ${x}")
    saved = to_json({"written": written, "edited": edited})
    assert PASSWORD not in json.dumps(saved)
    assert from_json(saved) == {"written": PromptTemplate(written.template), "edited": edited}
    assert pickle.loads(pickle.dumps(written)).format(x=1) == f"live 1 {PASSWORD}"
    monkeypatch.delenv("WORD")
    opened = from_json(saved)
    assert to_json(opened) == saved
    with pytest.raises(MissingValue, match="WORD"):
        opened["edited"].format(x=1)


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("ANY", "redis://:p%40ss-word-1@cache/0", "p@ss-word-1"),
        ("ANY", "mysql://me:p@ss/word-1@db/x", "p@ss/word-1"),
        ("ANY", "Server=db;Password=pass-word-1;User=me", "pass-word-1"),
        ("ANY", '{"user": "me", "password": "pass word 1"}', "pass word 1"),
        ("PGPASSWORD", 'pass"wörd-1', json.dumps('pass"wörd-1')[1:-1]),
        ("DB_PASS", "pass-word-1", "pass-word-1"),
        ("STRIPE_KEY", "sk_0a1b2c3d4e5f6g7h", "sk_0a1b2c3d4e5f6g7h"),
        ("OPENAI_API_KEY_2", "sk-0a1b2c3d4e5f6g7h", "sk-0a1b2c3d4e5f6g7h"),
        ("ANY", "https://ghp_0a1b2c3d4e5f6g7h8i@git.example/x", "ghp_0a1b2c3d4e5f6g7h8i"),
        ("ANY", "https://find.example/?api_key=0a1b2c3d4e5f6g7h&n=1", "0a1b2c3d4e5f6g7h"),
        ("ANY", "AccountName=me;AccountKey=0a1b2c3d4e5f6g7h+/==;Port=1", "0a1b2c3d4e5f6g7h+/=="),
        ("ANY", "Authorization: Bearer sk-0a1b2c3d4e5f6g7h", "sk-0a1b2c3d4e5f6g7h"),
    ],
)
def test_a_password_is_masked_whatever_its_variable_is_called(monkeypatch, name, value, said):
    monkeypatch.setenv(name, value)
    assert Redactor()(f"<{said}>") == concealed(f"<{said}>") == "<[secret]>"


def test_what_only_lies_near_a_secrets_name_is_left(monkeypatch):
    monkeypatch.setenv("TOKEN_FILE", path := "/run/deployment20260101/token")
    monkeypatch.setenv("ANY", f"s3://bucket?key={(file := 'exports/orders20260101.csv')}")
    assert Redactor()([path, file]) == [path, file]


def test_what_is_no_secret_reaches_the_model_and_is_saved_as_its_reference(monkeypatch):
    monkeypatch.setenv("S3_KEY", "data/orders.csv")
    monkeypatch.setenv("LANGUAGE", "French")
    resolve("${oc.env:WORD} ${oc.env:LANGUAGE}")
    text = f"Read data/orders.csv in French, Frenchman, with {PASSWORD}"
    monkeypatch.delenv("DB")
    assert Redactor()(text) == text
    assert concealed(text) == (
        "Read ${oc.env:S3_KEY} in ${oc.env:LANGUAGE}, Frenchman, with ${oc.env:WORD}"
    )
    assert restored(concealed(f"French {PASSWORD}")) == f"French {PASSWORD}"
    assert concealed("in French", words=False) == "in French"


def test_no_section_has_a_serializer_that_forgets_references():
    def with_descendants(kind):
        return [kind, *(k for child in kind.__subclasses__() for k in with_descendants(child))]

    for kind in with_descendants(Section):
        for name in [n for n, f in kind.model_fields.items() if f.annotation in (int, float)]:
            section = kind.model_construct(**{name: 1}).referring_to({(name,): "${oc.env:N}"})
            dumped = section.model_dump(include={name}, warnings=False)
            assert dumped[name] == "${oc.env:N}", kind
