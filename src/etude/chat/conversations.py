"""Calls to conversations."""

from etude.schema.records import Call, Json


def to_conversations(calls: list[Call]) -> list[Json]:
    """A rollout's own conversations. A new one starts where an agent's history changed."""
    conversations: list[Json] = []
    latest: dict[str | None, Json] = {}
    for call in calls:
        if call.auxiliary or not call.is_chat:
            continue
        conversation = latest.get(call.agent, {})
        history = conversation.get("messages", [])
        is_same = (
            call.messages[: len(history)] == history and conversation.get("tools") == call.tools
        )
        if not (conversation and is_same):
            conversations.append(conversation := {})
            latest[call.agent] = conversation
        conversation["messages"] = [*call.messages, call.response]
        conversation |= {"tools": call.tools} if call.tools else {}
    return conversations
