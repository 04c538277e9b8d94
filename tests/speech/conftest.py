import importlib.util

# Only `make test-speech` has the reference. If it lost it, it would find no tests, and so fail.
collect_ignore_glob = [] if importlib.util.find_spec("chatterbox") else ["test_*.py"]
