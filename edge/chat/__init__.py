"""Conversations: the history, the loop that runs tools, and saved chats."""
