"""Which code a hash covers."""

import ast
import os

import pytest

import etude
from etude.runner.fingerprint import fingerprint_object
from etude.utils import fingerprint
from etude.utils.fingerprint import Fingerprints

READERS = "etude.data.workbooks"


def reached(root, *modules):
    return set(Fingerprints(root)._reached(modules))


def test_the_quick_reading_of_the_library_finds_what_the_parser_does():
    files = list((fingerprint._LIBRARY / "etude").rglob("*.py"))
    assert len(files) > 100
    for file in files:
        source, package = file.read_bytes(), file.relative_to(fingerprint._LIBRARY).parts[:-1]
        running = [
            statement
            for node in ast.parse(source).body
            for statement in (node.orelse if is_for_types(node) else [node])
        ]
        imports = [
            ast.unparse(node)
            for statement in running
            for node in ast.walk(statement)
            if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        # It would miss what is taken from the package itself, as in `etude.trace`.
        assert "import etude" not in imports or "cli" in package, file
        parsed = fingerprint._uses("\n".join(imports).encode(), *package)
        assert parsed <= fingerprint._library_uses(source, *package), file


def is_for_types(node):
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


def test_an_edit_that_keeps_a_files_size_and_time_is_seen(tmp_path, monkeypatch):
    (library := tmp_path / "etude").mkdir()
    monkeypatch.setattr(fingerprint, "_LIBRARY", tmp_path)
    for name, text in {"__init__": "", "main": "import etude.a", "a": "", "b": ""}.items():
        (library / f"{name}.py").write_text(text)
    hashes, stat = [Fingerprints(tmp_path).of("etude.main")], (library / "main.py").stat()
    for name, text in {"main": "import etude.b", "b": "X = 1"}.items():
        (library / f"{name}.py").write_text(text)
        os.utime(library / f"{name}.py", ns=(stat.st_atime_ns, stat.st_mtime_ns))
        hashes.append(Fingerprints(tmp_path).of("etude.main"))
    assert len(set(hashes)) == 3


@pytest.mark.parametrize(
    ("code", "reads_data"),
    [
        ("import etude\n@etude.rollout\ndef solve(): etude.emit_reward(1)", False),
        ("import etude\nif __name__ == '__main__': etude.tune(etude.dev())", False),
        ("from etude.pipeline import flows, run_stage", False),
        ("import etude\ndef solve(): etude.Dataset('shots.xlsx')", True),
        ("import etude as e\ndef solve(): e.Dataset('shots.xlsx')", True),
        ("from etude import Dataset", True),
        ("from etude import *", True),
    ],
)
def test_an_agent_reaches_only_what_it_takes_from_etude(tmp_path, monkeypatch, code, reads_data):
    (tmp_path / "mine.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    found = reached(tmp_path, "mine")
    assert "mine" in found
    assert (READERS in found) == reads_data
    packages = {name.split(".")[1] for name in found if "." in name}
    assert not packages & {"report", "tracking", "gate", "cli", "export", "serving", "pipeline"}


def test_so_does_an_agent_in_memory(tmp_path):
    def plain():
        etude.emit_reward(1)

    def reading():
        etude.Dataset("shots.xlsx")

    found = [reached(tmp_path, *fingerprint_object(agent).modules) for agent in (plain, reading)]
    assert [READERS in modules for modules in found] == [False, True]
    assert "etude.runner.tracing" in found[0]


def test_modules_that_are_started_by_name_are_reached(tmp_path):
    files = (fingerprint._LIBRARY / "etude/engines/verl").glob("[a-z]*.py")
    modules = {f"etude.engines.verl.{file.stem}" for file in files if file.stem != "keys"}
    assert "etude.engines.verl.cpu_platform" in modules
    assert modules <= reached(tmp_path, "etude.engines.verl.backend")


def test_a_hash_without_losses_covers_all_else_in_their_files(tmp_path, monkeypatch):
    (tmp_path / "etude").mkdir()
    (tmp_path / "etude/__init__.py").touch()
    monkeypatch.setattr(fingerprint, "_LIBRARY", tmp_path)
    text = "class A:\n    def f() -> LossOutputs:\n        a = 1\n\n        b = 2\n\n    c = 3\n"
    hashes = []
    for edit in ("0", "1", "2", "3"):
        (tmp_path / "etude/toy.py").write_text(text.replace(edit, "9"))
        hashes.append([Fingerprints(tmp_path).of("etude.toy", losses=on) for on in (True, False)])
    whole, rest = zip(*hashes, strict=True)
    assert len(set(whole)) == 4
    assert rest[0] == rest[1] == rest[2] != rest[3]
