"""A Hugging Face Hub on this machine, for this process and for the commands that it starts."""

import contextlib
import hashlib
import http.server
import json
import threading
import urllib.parse
from pathlib import Path

from huggingface_hub import close_session, constants

OLD, NEW = "a" * 40, "b" * 40
MODEL = "owner/model"


class Hub:
    """Every repository has the same `commits`, which are folders. `main()` is the latest."""

    def __init__(self, folder, cache, monkeypatch):
        self.commits = {OLD: folder}
        self.main = lambda: OLD
        self.cache = cache
        self.fails = lambda path: None  # gives the status of a request that fails
        self.hangs = False
        self.requests = []
        self.served = set()
        self.closing = threading.Event()
        self._monkeypatch = monkeypatch

    def push(self, folder):
        self.commits[NEW] = folder
        self.main = lambda: NEW

    def set_offline(self, offline=True):
        self._monkeypatch.setenv("HF_HUB_OFFLINE", str(int(offline)))
        self._monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)

    def snapshot(self, commit=OLD):
        return self.cache / "models--owner--model/snapshots" / commit

    def answer(self, path):
        """The status, headers and body with which the real Hub answers one who has no token."""
        self.requests.append(path)
        if self.hangs:
            self.closing.wait()
        if status := self.fails(path):
            return status, {}, b""
        if "owner/typo" in path:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if "no-such-revision" in path:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit = next((commit for commit in self.commits if commit in path), None) or self.main()
        files = _contents(self.commits[commit])
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        not_found = 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}, b""
        if "/tree/" in path:
            subfolder = path.partition("/tree/")[2].partition("/")[2]
            names = [name for name in files if name.startswith(subfolder)]
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in names]
            return (200, {}, json.dumps(listing).encode()) if listing else not_found
        if path.startswith("/api/models/"):
            info = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(info).encode()
        if "owner/gated" in path:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        name = path.partition("/resolve/")[2].partition("/")[2]
        if name not in files:
            return not_found
        self.served.add(name)
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{digests[name]}"'}, files[name]


def _contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@contextlib.contextmanager
def serving(folder, cache, monkeypatch):
    hub = Hub(folder, cache, monkeypatch)
    monkeypatch.setattr("edge.storage.hub.PAUSES_S", (0, 0))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(urllib.parse.unquote(self.path.partition("?")[0]))
            with contextlib.suppress(ConnectionError):  # the client may have given up
                self.send_response(status)
                for name, value in (headers | {"Content-Length": str(len(body))}).items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_HOME", str(cache))
        monkeypatch.setenv("HF_HUB_CACHE", str(cache))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        # The clients in this process have read the environment already.
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        hub.set_offline(False)
        close_session()
        yield hub
        hub.closing.set()
        server.shutdown()
        close_session()
