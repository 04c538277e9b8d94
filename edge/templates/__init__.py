"""Chat templates: rendering them safely, and finding how they mark thoughts and tool calls."""
