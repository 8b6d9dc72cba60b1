from tests.compat.surface import SNAPSHOT, surface


def test_nothing_public_is_gone_or_changed():
    """A line may change only so that every program written against the old one still works."""
    assert sorted({*SNAPSHOT.read_text().splitlines()} - surface()) == []


def test_whatever_is_new_was_made_public_on_purpose():
    new = sorted(surface() - {*SNAPSHOT.read_text().splitlines()})
    assert new == [], "run `python -m tests.compat.surface`"
