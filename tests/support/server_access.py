"""A server that is started as the command starts it."""

import contextlib
import re
import subprocess

import openai

from tests.edge.server.conftest import user
from tests.support.command import EDGE

CHAT = "/v1/chat/completions"
BRIEF = {"messages": [user("a")], "max_tokens": 1}


@contextlib.contextmanager
def serving(model, *flags):
    """The command's process, and a client of it."""
    with subprocess.Popen([*EDGE, "serve", model, "--port", "0", *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"http://\S+/v1", line)))
            direct = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=url, api_key="sesame", max_retries=0, http_client=direct) as client:
                yield process, client
        finally:
            process.kill()
