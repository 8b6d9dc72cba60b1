"""Schemas and results as text for the model, and the parsing of its replies."""

import re

from etude.agents.sql.sandbox import QueryResult, Value

SCHEMA_QUERY = """
SELECT t.name, c.name, c.type, c.pk, f."table", f."to"
FROM sqlite_master AS t
JOIN pragma_table_info(t.name) AS c
LEFT JOIN pragma_foreign_key_list(t.name) AS f ON f."from" = c.name COLLATE NOCASE
WHERE t.type = 'table' AND t.name NOT GLOB 'sqlite_*'
GROUP BY t.rowid, c.cid
ORDER BY t.rowid, c.cid
"""
_VALUE_WIDTH, _LINE_WIDTH = 60, 300
_PLAIN_NAME = re.compile(r"[^\W\d]\w*")
_LANGUAGE = re.compile(r"\A(?:sqlite3?|sql)\b", re.IGNORECASE)
_BARE_QUERY = re.compile(r"\s*(?:select|with)\b", re.IGNORECASE)
_VERDICT = re.compile(r"verdict\W{0,8}(correct|wrong|incorrect)\b", re.IGNORECASE)


def format_schema(schema: QueryResult) -> str:
    """Writes a line for each table, from the result of SCHEMA_QUERY."""
    tables: dict[str, list[str]] = {}
    for table, column, kind, is_key, parent, target in schema.rows:
        words = [_name(column), str(kind).lower(), "key" if is_key else ""]
        if parent:
            words += ["->", ".".join(map(_name, filter(None, [parent, target])))]
        tables.setdefault(_name(table), []).append(" ".join(filter(None, words)))
    return _readable("\n".join(f"{name}({', '.join(parts)})" for name, parts in tables.items()))


def format_result(result: QueryResult, shown_rows: int) -> str:
    if result.error:
        return f"Error: {_cut(result.error, _LINE_WIDTH)}"
    table = [result.columns, *result.rows[:shown_rows]]
    lines = [_cut(" | ".join(map(_value, row)), _LINE_WIDTH) for row in table]
    count = len(result.rows)
    return "\n".join([*lines, f"({count} row{'s' * (count != 1)} in all)"])


def _name(name: Value) -> str:
    text = str(name)
    return text if _PLAIN_NAME.fullmatch(text) else '"' + text.replace('"', '""') + '"'


def _value(value: Value) -> str:
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    return "NULL" if value is None else _cut(str(value), _VALUE_WIDTH)


def _cut(text: str, width: int) -> str:
    return _readable(" ".join(text[:width].splitlines())) + "..." * (len(text) > width)


def _readable(text: str) -> str:
    """Replaces bytes that are no UTF-8, which cannot be sent as JSON."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def read_query(reply: str) -> str | None:
    """Gives the reply's only code block, or all of a reply that starts as a query does."""
    match reply.split("```"):
        case [_, block, _]:
            return _LANGUAGE.sub("", block).strip() or None
        case [whole] if _BARE_QUERY.match(whole):
            return whole.strip()
    return None


def read_verdict(reply: str) -> bool | None:
    """Whether the checker accepts the query. None unless it gives exactly one verdict."""
    verdicts = _VERDICT.findall(reply)
    return verdicts[0].lower() == "correct" if len(verdicts) == 1 else None
