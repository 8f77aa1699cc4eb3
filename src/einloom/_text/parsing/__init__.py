"""From a chat answer, as it streams, to its reasoning, its content and its tool calls."""
