"""Which code a hash covers."""

import ast
import os

from etude.utils import fingerprint
from etude.utils.fingerprint import Fingerprints


def test_the_quick_reading_of_the_library_finds_what_the_parser_does():
    files = list((fingerprint._LIBRARY / "etude").rglob("*.py"))
    assert len(files) > 100
    for file in files:
        source, package = file.read_bytes(), file.relative_to(fingerprint._LIBRARY).parts[:-1]
        parsed = fingerprint._imported(ast.parse(source), package)
        assert fingerprint._imports(source, *package) == parsed, file


def test_an_edit_that_keeps_a_files_size_and_time_is_seen(tmp_path, monkeypatch):
    (library := tmp_path / "etude").mkdir()
    monkeypatch.setattr(fingerprint, "_LIBRARY", tmp_path)
    for name, text in {"main": "import etude.a", "a": "", "b": ""}.items():
        (library / f"{name}.py").write_text(text)
    hashes, stat = [Fingerprints(tmp_path).of("etude.main")], (library / "main.py").stat()
    for name, text in {"main": "import etude.b", "b": "X = 1"}.items():
        (library / f"{name}.py").write_text(text)
        os.utime(library / f"{name}.py", ns=(stat.st_atime_ns, stat.st_mtime_ns))
        hashes.append(Fingerprints(tmp_path).of("etude.main"))
    assert len(set(hashes)) == 3
