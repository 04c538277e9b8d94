"""Short completions, which each runtime should give alike."""

from tests.support.litert_lm import printable

QUESTIONS = ["Who is there?", "The ferry leaves the island at seven. " * 20, "Is it raining?"]


def completion(engine, prompt):
    text = printable(engine.session().generate(prompt, max_tokens=8).text)
    assert text
    return text
