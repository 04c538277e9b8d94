"""The same completions in edge-lm and in LiteRT-LM."""

from tests.support.litert_lm import printable

QUESTIONS = ["Who is there?", "The ferry leaves the island at seven. " * 20, "Is it raining?"]


def official_completion(official, prompt):
    with official.create_session(apply_prompt_template=False, max_output_tokens=8) as session:
        session.run_prefill([prompt])
        return printable(session.run_decode().texts[0])


def our_completion(engine, prompt):
    text = printable(engine.detokenize(engine.session().generate(prompt, max_tokens=8).token_ids))
    assert text
    return text
