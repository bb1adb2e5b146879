"""Rewrites a chat's history for templates that render one tool call per message."""

from collections import deque
from typing import Any

Message = dict[str, Any]


def split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Return `messages` with one assistant message per tool call, each followed by that call's result."""
    remaining_messages = deque(messages)
    split_messages = []
    while remaining_messages:
        message = remaining_messages.popleft()
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            split_messages.append(message)
            continue
        results = []
        while remaining_messages and remaining_messages[0]["role"] == "tool":
            results.append(remaining_messages.popleft())
        call_indices = {str(call["id"]): index for index, call in enumerate(calls) if "id" in call}
        results_by_call: list[list[Message]] = [[] for _ in calls]
        for result_index, result in enumerate(results):
            call_index = call_indices.get(str(result.get("tool_call_id")), min(result_index, len(calls) - 1))
            results_by_call[call_index].append(result)
        for index, call in enumerate(calls):
            base_message = message if index == 0 else {"role": "assistant", "content": ""}
            split_messages += [base_message | {"tool_calls": [call]}, *results_by_call[index]]
    return split_messages
