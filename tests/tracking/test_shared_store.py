"""Projects that write to one store never share a registered model by default."""

import shutil

from etude.tracking.mirror import TrackingTarget, sync
from etude.tracking.record import RunRecord, record_files
from tests.tracking.nights import Store


def as_another_project(project):
    """Its runs had other tasks, at another time, and its second promotion was undone."""
    files = record_files(project.history.records)
    records = list(map(RunRecord.read, files))
    shutil.rmtree(project.history.records)
    for record in records:
        lineage = record.candidate.lineage | {"data_hash": "another"}
        candidate = record.candidate.model_copy(update={"lineage": lineage})
        changes = {"candidate": candidate, "ended_at": record.ended_at + 1}
        record.model_copy(update=changes).save(project.history.records)
    project.history.add("rolled_back", project.champion, to=project.promoted[0])


def test_each_project_has_its_own_champion_and_a_clone_finds_it(
    copy_of_nights, empty_store, tmp_path, caplog
):
    uri = f"sqlite:///{shutil.copy(empty_store, tmp_path / 'shared.db')}"
    first, clone, other = map(copy_of_nights, ("first", "clone", "other"))
    as_another_project(other)
    for project in (first, clone, other):
        project.track_with(uri=uri)
    for project in (first, other):
        sync(project.files)
    names = [TrackingTarget.of(project.files).model_name for project in (first, clone, other)]
    store = Store(uri)
    assert "etude" == names[0] == names[1] != names[2]
    assert {model.name for model in store.client.search_registered_models()} == {*names}
    assert [store.champion(name) for name in names[1:]] == [first.champion, other.champion]
    assert f"models:/{names[2]}@champion" in caplog.text
