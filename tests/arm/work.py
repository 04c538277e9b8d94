"""What runs on the emulated core. Python starts slowly there, so one process does a list of calls.

As a program: work.py CALLS RESULTS. Both are pickles: a mapping to (function, arguments), and one to the results.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import edge
from edge.executor import Executor, Feed, FeedRunner
from tests.support import jobs


def logits(job, bundle):
    return jobs.run(job, bundle, "cpu", threads=1)


def logits_by_width(bundle, widths):
    """Those of the same tokens, in calls of each width."""
    found = []
    with edge.Engine(bundle, threads=1, prefix_cache_mb=0) as engine:
        for width in widths:
            session = engine.session()
            session.prefill(jobs.IDS[:20])
            found.append(np.concatenate([session.logits(jobs.IDS[at : at + width]) for at in range(20, 44, width)]))
    return found


def logits_in_a_batch(bundle, is_adapted):
    """Those of a step of three sequences together, those of each alone, and how many calls the step took."""
    with edge.Engine(bundle, threads=1) as engine:
        decoder = engine._open().decoder
        adapter = jobs.random_adapter(decoder) if is_adapted else None
        executors = [Executor(decoder, adapter=adapter) for _ in range(3)]
        for executor, length in zip(executors, (5, 20, 70), strict=True):
            executor.prefill(jobs.IDS[:length])
        alone = [executor.fork().decode(jobs.IDS[0]).copy() for executor in executors]
        feeds = [Feed(executor, jobs.IDS[0]) for executor in executors]
        runner = FeedRunner(decoder)
        calls = runner.calls(feeds)
        for call in calls:
            runner.run(call)
        return np.concatenate([feed.logits for feed in feeds]), np.array(alone), len(calls)


def reply(bundle, message, options):
    """Its text, its ids, and how many tokens were drafted."""
    with edge.Engine(bundle, threads=1) as engine:
        found = engine.conversation().send(message, temperature=0, **options)
    return found.text, found.token_ids, found.stats.drafted_tokens


def chat_in_litert_lm(bundle, messages, settings):
    """Each reply of Google's own engine, and the tokens in use after it."""
    from tests.support.litert_lm import bare_engine  # an older core cannot load it

    with bare_engine(bundle, **settings) as engine, engine.create_conversation() as chat:
        return [(str(chat.send_message(message)), chat.token_count) for message in messages]


def scores_in_litert_lm(bundle, prompt, text, settings):
    """The log-probability that Google's own engine gives each token of `text`."""
    from tests.support.litert_lm import bare_engine

    with bare_engine(bundle, **settings) as engine, engine.create_session(apply_prompt_template=False) as session:
        session.run_prefill([prompt])
        return np.array(session.run_text_scoring([text], store_token_lengths=True).token_scores[0])


if __name__ == "__main__":
    calls = pickle.loads(Path(sys.argv[1]).read_bytes())
    results = {key: globals()[function](*arguments) for key, (function, arguments) in calls.items()}
    Path(sys.argv[2]).write_bytes(pickle.dumps(results))
