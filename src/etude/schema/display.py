"""Text that is safe to print on a terminal."""

import json
import re

# A model's or a tool's text must not be able to move the cursor or recolour the screen.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_json(value: object) -> str:
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", json_text(value))


def json_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
