"""Scripts that run edge-lm in a process of its own."""

ASKING = ["--prompt", "Who is there?", "--max-tokens", 5, "--ignore-eos", "--threads", 1]
# Python ignores the signal for a file that outgrows its limit, so the write fails as on a full disk. Restored, the
# signal kills the process in the middle of that write.
LIMITED = """
import resource, signal, sys
sys.dont_write_bytecode = True
size, kill = int(sys.argv.pop(1)), sys.argv.pop(1) == "killed"
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL if kill else signal.SIG_IGN)
if kill:
    import edge.storage.files
    edge.storage.files.require_room = lambda *_: None  # or the kill would come before the first byte
from edge.cli import main
main()
"""
