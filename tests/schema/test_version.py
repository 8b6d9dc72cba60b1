import pytest

from etude.schema.version import OPTIMIZER_FILE, RESOURCES_FILE, has_lost_optimizer, is_intact, seal


@pytest.mark.parametrize("optimizer", ["none", "kept", "freed"])
def test_a_changed_prompt_is_noticed_with_or_without_an_optimizers_state(tmp_path, optimizer):
    (tmp_path / RESOURCES_FILE).write_text("a prompt")
    if optimizer != "none":
        (tmp_path / OPTIMIZER_FILE).write_text("moments")
    seal(tmp_path, base_model="m", base_revision="r", parent=None, step=1, cursor=0)
    if optimizer == "freed":
        (tmp_path / OPTIMIZER_FILE).unlink()
    assert is_intact(tmp_path)
    assert has_lost_optimizer(tmp_path) == (optimizer == "freed")
    (tmp_path / RESOURCES_FILE).write_text("a pro")
    assert not is_intact(tmp_path)
