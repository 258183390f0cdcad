"""Messages, and the `chat` command."""

import dataclasses
import json

import jax
import pytest
from click.testing import CliRunner

import gizquant_jax as gq
from gizquant_jax import models
from gizquant_jax.cli import main
from gizquant_jax.models._conversation import Conversation
from gizquant_jax.models._generation_config import choices_of
from tests.support import tiny

pytestmark = pytest.mark.slow

TEMPLATE = """{% for message in messages %}{{ message.role }}:
{{- message.content if not (hides_answers and message.role == 'assistant') }}<|endoftext|>
{%- endfor %}assistant:"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.llama(tmp_path_factory.mktemp("chat"), max_position_embeddings=256)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


def conversation_with(model, **options):
    return Conversation(model, choices_of(model, True, max_tokens=4), **{"context": 256} | options)


def test_messages_and_options_reach_the_template(folder):
    model = models.load(folder)
    messages = [{"role": role, "content": "the"} for role in ("system", "assistant", "user")]
    text = "system:the<|endoftext|>assistant:<|endoftext|>user:the<|endoftext|>assistant:"
    options = {"max_tokens": 4, "template_options": {"hides_answers": True}}
    assert list(models.generate(model, messages, **options)) == list(
        models.generate(model, text, max_tokens=4)
    )
    for prompt, template_options, message in [
        (messages, {"enable_thinking": False}, "no option 'enable_thinking'"),
        ("the", {"hides_answers": True}, "are for a chat"),
        ([{"content": "the"}], None, "a list of messages"),
        ([], None, "a list of messages"),
    ]:
        with pytest.raises(gq.GizquantError, match=message):
            models.generate(model, prompt, template_options=template_options)


@pytest.mark.parametrize("hides_answers", [False, True])
def test_a_turn_reads_only_what_is_new_and_compiles_nothing(folder, hides_answers, caplog):
    model = models.load(folder)
    # Random weights would pick bytes that are no text, and that no template could give back.
    words = [token for word in ("the", " and", " of") for token in model.tokenizer.encode(word)]
    head = model.params["output.weight"]
    only_words = (0 * head).at[words, :].set(9 * head[words, :])
    params = model.params | {"output.weight": only_words.at[words[0]].set(-9 * head[words[1]])}
    model = dataclasses.replace(model, params=params)
    options = {"hides_answers": hides_answers}
    conversation = conversation_with(model, system="a", template_options=options, cache="float32")
    messages = []
    for message in ("the", "of the " * 20, "Software"):
        messages += [{"role": "user", "content": message}]
        with jax.log_compiles():
            answer = conversation.answer(message)
            text = "".join(answer)
        assert "Compiling" not in caplog.text
        whole = [{"role": "system", "content": "a"}, *messages]
        afresh = models.generate(
            model, whole, max_tokens=4, template_options=options, cache="float32"
        )
        assert text == "".join(afresh) != ""
        messages += [{"role": "assistant", "content": text}]
    assert answer.prompt_tokens < afresh.prompt_tokens / 2


def test_a_full_context_forgets_the_first_turns_aloud(folder):
    conversation = conversation_with(models.load(folder))
    with pytest.raises(gq.GizquantError, match="there is room for 252"):
        conversation.answer(" the" * 300)
    with pytest.warns(UserWarning, match=r"first \d turns are forgotten"):
        for _ in range(4):
            list(conversation.answer(" the" * 60))


def test_the_command_answers_each_line(folder, gpt2):
    result = CliRunner().invoke(main, ["chat", str(folder), "-n", "4"], input="the\n\nof\n")
    alone = CliRunner().invoke(main, ["generate", str(folder), "--chat", "-p", "the", "-n", "4"])
    assert (
        result.exit_code == 0
        and result.stdout.startswith(alone.stdout)
        and result.stdout != alone.stdout
    )
    assert "no chat template" in CliRunner().invoke(main, ["chat", str(gpt2)]).stderr
