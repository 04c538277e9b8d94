"""A model that could answer no message is refused at conversion."""

import pytest

import converters
import edge
from tests.support.checkpoints import TEMPLATE, byte_level_tokenizer, save_llama, save_tokenizer

ROWS = byte_level_tokenizer().get_vocab_size()


@pytest.fixture
def with_new_tokens(tmp_path):
    """Saves a model whose tokenizer has two tokens past the end of its table."""

    def save(template):
        tokenizer = byte_level_tokenizer()
        tokenizer.add_special_tokens(["<|open|>", "<|shut|>"])
        return save_llama(tmp_path / "source", vocab_size=ROWS, text={"tokenizer": tokenizer, "template": template})

    return save


@pytest.mark.parametrize("edge_only", [False, True])
def test_a_template_that_writes_tokens_past_the_table_is_refused(with_new_tokens, tmp_path, edge_only):
    source = with_new_tokens(TEMPLATE.replace("<|turn|>", "<|open|>").replace("<|end|>", "<|shut|>"))
    with pytest.raises(edge.CheckpointError, match=r"<\|open\|>.*<\|shut\|>.*resize_token_embeddings"):
        converters.convert(source, tmp_path / "out.litertlm", edge_only=edge_only)
    assert not (tmp_path / "out.litertlm").exists()


def test_such_a_token_that_only_some_chats_have_is_a_warning(with_new_tokens, load, caplog):
    engine = load(with_new_tokens("{% if tools %}<|open|>{% endif %}" + TEMPLATE))
    assert len(engine.conversation().send("Alice", max_tokens=2, ignore_eos=True).token_ids) == 2
    assert "no embedding for <|open|>, so" in caplog.text


@pytest.mark.parametrize("template", ["{{ raise_exception('never') }}", "{{ settings.greeting }}"])
def test_a_template_that_renders_no_chat_is_refused(editable, load, template):
    save_tokenizer(editable, template=template + TEMPLATE)
    with pytest.raises(edge.TemplateError, match=r"could answer no message.*correct the template"):
        load(editable)
