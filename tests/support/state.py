"""The comparison of a chat with a fresh prefill of its history."""

from tests.support.checkpoints import assert_close
from tests.support.multimodal import all_logprobs, ask

SYSTEM = "The ferry leaves the island at seven, and Alice counts the boats in the harbour. " * 3


def assert_as_fresh(engine, chat, question="Who is there?"):
    """`engine` has no prefix cache, so its chat prefills everything."""
    fresh = ask(engine.conversation(messages=chat.messages), question)
    reply = ask(chat, question)
    assert (fresh.stats.cached_tokens, reply.prompt_ids) == (0, fresh.prompt_ids)
    assert_close(all_logprobs(reply), all_logprobs(fresh))
    return reply
