"""How models write reasoning and tool calls, and how we read and constrain what they write."""
