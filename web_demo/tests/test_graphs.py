"""Each form of the decoder gives the replies of LiteRT-LM for the desktop, which other tests hold to edge-lm's."""

import pytest

from tests.support.long_chats import EXACT, MESSAGES, ROUNDED, assert_like_the_desktop, convert_form


@pytest.mark.parametrize("form", EXACT | ROUNDED)
def test_a_long_chat_is_that_of_the_desktop(demo, tmp_path, form):
    path = convert_form(form, tmp_path)
    demo.open(path)
    assert_like_the_desktop(form, path, [(demo.ask(message), demo.used) for message in MESSAGES])
