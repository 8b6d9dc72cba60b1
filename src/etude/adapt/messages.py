"""Calls to conversations."""

from etude.schema.records import Call, Json


def to_conversations(calls: list[Call]) -> list[list[Json]]:
    """One rollout's conversations. A new one starts wherever the agent changed its history."""
    conversations: list[list[Json]] = []
    for call in calls:
        if conversations and call.messages[: len(conversations[-1])] == conversations[-1]:
            conversations.pop()
        conversations.append([*call.messages, call.response])
    return conversations
