"""`edge eval`: how well models do a user's own task. Start reading at procedure.py."""
