from etude.report.turns import Turn, abridged


def test_a_long_rollout_keeps_both_ends_and_says_how_much_is_missing():
    turns = [Turn("reply", "model", str(number)) for number in range(500)]
    texts = [turn.text for turn in abridged(turns)]
    assert texts[14:17] == ["14", "470 turns are left out here.", "485"]
    assert (texts[0], texts[-1], len(texts)) == ("0", "499", 31)
    assert abridged(turns[:31]) == turns[:31]
