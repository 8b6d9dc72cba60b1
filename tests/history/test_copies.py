"""Two copies of a project: neither may decide as if the other's champion did not exist."""

import shutil

import pytest
from dvc.repo import Repo

from etude.cli.main import main
from etude.history.backup import back_up, dvc_hash
from etude.history.events import champion_id
from etude.history.folder import History
from etude.pipeline.executors.dvc.repo import check_history
from etude.schema.errors import Mismatch
from etude.schema.layout import Project

PARAMS = "{task: chat, model: {path: m}, versions: {v1: {from: v0}}, tracking: {monitors: []}}"
LOCK = """schema: '2.0'
stages:
  track:
    cmd: python stages/track.py
    outs:
    - path: runs/_history
      hash: md5
      md5: {}
"""


class Copy:
    def __init__(self, root):
        self.root, self.files = root, Project(root)
        self.history = History.of(self.files)

    def night(self, version, promotes=True):
        """What `plan` and `track` do to the history. It gives the commit's dvc.lock."""
        self.plan()
        self.history.count_try(version, version, ["task"], anew=True)
        self.history.add("promoted" if promotes else "refused", version, version, origin=None)
        shutil.rmtree(self.files.history_backup, ignore_errors=True)
        back_up(self.history, self.files.history_backup)
        return self.check_out(LOCK.format(dvc_hash(self.files.history_backup)))

    def check_out(self, lock):
        (self.root / "dvc.lock").write_text(lock)
        return lock

    def pull(self, other):
        shutil.rmtree(self.files.history_backup, ignore_errors=True)
        shutil.copytree(other.files.history_backup, self.files.history_backup)
        self.check_out((other.root / "dvc.lock").read_text())

    def plan(self):
        check_history(self.files)
        return champion_id(self.history.events())


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """Both have the champion A. Versions have no files here."""
    monkeypatch.setattr(History, "shipped", None)
    monkeypatch.setattr(History, "protected", lambda _: set())
    server, laptop = Copy(tmp_path / "server"), Copy(tmp_path / "laptop")
    server.night("A")
    laptop.pull(server)
    assert laptop.plan() == "A"
    return server, laptop


def test_a_copy_with_the_commit_and_not_its_backup_neither_runs_nor_promotes(copies, capsys):
    server, laptop = copies
    laptop.check_out(server.night("B"))
    with pytest.raises(Mismatch, match="`dvc pull`"):
        laptop.plan()
    (laptop.root / "params.yaml").write_text(PARAMS)
    with pytest.raises(SystemExit, match="2"):
        main(["promote", "--project", str(laptop.root)])
    assert "`dvc pull`" in capsys.readouterr().err
    laptop.pull(server)
    assert laptop.plan() == "B"


@pytest.mark.parametrize("laptop_promotes", [False, True])
def test_refusals_on_one_side_are_merged_and_every_try_counts(copies, laptop_promotes):
    server, laptop = copies
    laptop.night("C", laptop_promotes)
    server.night("B", not laptop_promotes)
    laptop.pull(server)
    champion = "C" if laptop_promotes else "B"
    assert laptop.plan() == champion
    laptop.night("D", promotes=False)
    server.pull(laptop)
    assert server.plan() == champion
    assert server.history.events() == laptop.history.events()
    assert server.history.tries_by_task() == {"task": 4}


@pytest.mark.parametrize(("gives_way", "champion"), [(True, "B"), (False, "C")])
def test_two_champions_stop_the_run_until_one_is_chosen(copies, gives_way, champion):
    server, laptop = copies
    server.night("B")
    laptop.night("C")
    laptop.pull(server)
    with pytest.raises(Mismatch, match="elsewhere"):
        laptop.plan()
    shutil.rmtree(laptop.history.folder if gives_way else laptop.files.history_backup)
    if not gives_way:
        (laptop.root / "dvc.lock").unlink()
    assert laptop.plan() == champion


def test_an_older_commit_a_rollback_and_an_alias_that_both_adopted_stop_nothing(copies):
    server, laptop = copies
    older = server.night("B")
    server.night("C")
    server.check_out(older)
    server.history.add("rolled_back", "C", to="B")
    assert server.plan() == "B"
    server.night("D", promotes=False)
    laptop.pull(server)
    assert laptop.plan() == "B"
    for copy in copies:
        copy.history.add("promoted", "A")
    shutil.rmtree(server.files.history_backup)
    back_up(server.history, server.files.history_backup)
    laptop.night("E")
    laptop.pull(server)
    assert laptop.plan() == "E"


def test_dvc_names_a_backup_alike_and_its_cache_vouches_for_an_older_one(copies):
    server, _ = copies
    server.history.update("records/é.json", run=1)
    older = server.night("B")
    with Repo.init(str(server.root), no_scm=True) as repo:
        [stage] = repo.add(str(shutil.copytree(server.files.history_backup, server.root / "old")))
    assert older == LOCK.format(stage.outs[0].hash_info.value)
    server.night("C")
    server.history.note(backups=[])
    server.check_out(older)
    assert server.plan() == "C"
