"""`causeway run` and `causeway chat`, as a shell runs them."""

import json
import re

import pytest

from causeway.cli.terminal import harmless
from testbed import tiny
from tests.support import command


def test_run_streams_the_reply_and_then_reports_speed(scripted):
    result = command("run", scripted("Hello", " you", "</s>"), "Hi", "--threads", 1)
    assert (result.returncode, result.stdout) == (0, "Hello you\n")
    assert "1 thread," in result.stderr
    assert re.search(r"3 tokens; .* tokens/s\n$", result.stderr)


@pytest.mark.parametrize("raw", [False, True])
def test_run_uses_the_chat_template_unless_told_not_to(tiny_folder, tiny_llm, raw):
    flags = ["--seed", 1, "--temperature", 0.8, "--max-new-tokens", 6, *["--raw"] * raw]
    prompt = "Hi" if raw else [{"role": "user", "content": "Hi"}]
    expected = "".join(tiny_llm.stream(prompt, seed=1, temperature=0.8, max_new_tokens=6))
    assert command("run", tiny_folder, "Hi", *flags).stdout == expected.replace("\r", "\n") + "\n"


def test_run_prints_a_handlers_reply(scripted, tmp_path):
    folder = scripted("Hello", " you", "</s>")
    (file := tmp_path / "payload.json").write_text('{"inputs": "Go"}', "utf-16")
    result = command("run", folder, "--handler", "plain", "--payload", file, "--stop", " y")
    assert json.loads(result.stdout) == {"generated_text": "Hello"}
    result = command(
        "run", folder, "--handler", "likelihood", "--payload", "-", stdin='{"inputs":"##"}'
    )
    logits, likelihood = json.loads(result.stdout)
    assert (len(logits[0]), len(likelihood)) == (2, 1)


def test_chat_remembers_the_conversation_until_it_is_cleared(tiny_folder, tiny_llm):
    first = [{"role": "system", "content": "S"}, {"role": "user", "content": "a"}]
    one = tiny_llm.chat(first, max_tokens=4).text.strip()
    more = [{"role": "assistant", "content": one}, {"role": "user", "content": "b"}]
    two = tiny_llm.chat(first + more, max_tokens=4).text.strip()
    flags = ["--system", "S", "--temperature", 0, "--max-new-tokens", 4]
    result = command("chat", tiny_folder, *flags, stdin="a\nb\n/clear\na\n")
    assert (result.returncode, result.stdout) == (0, f"{one}\n{two}\n{one}\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "./nowhere", "Hi"], "there is no folder"),
        (["run", "MODEL"], "give a prompt or --payload"),
        (["run", "MODEL", "Hi", "--top-p", "2"], "top_p must be"),
        (["run", "MODEL", "Hi", "--threads", "x"], "threads must be"),
        (["run", "MODEL", "Hi", "--handler", "chatt"], "did you mean 'chat'"),
        (["run", "MODEL", "--payload", "absent.json"], "absent.json: No such file"),
        (["run", "MODEL", "--payload", "-"], "standard input is not valid JSON"),
        (["run", "MODEL", "Hi", "--bogus"], "--bogus"),
        (["fly"], "fly"),
    ],
)
@pytest.mark.slow
def test_a_mistake_is_one_line(tiny_folder, arguments, message):
    result = command(*(tiny_folder if word == "MODEL" else word for word in arguments))
    assert result.returncode != 0
    assert result.stdout == ""
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


def test_a_model_cannot_command_the_terminal():
    assert harmless("a\x1b[2J\r\n\tb") == "a\\x1b[2J\\x0d\n\tb"


@pytest.mark.slow
def test_inspect_needs_no_weights(tmp_path):
    sizes = {"hidden_size": 896, "num_hidden_layers": 24, "intermediate_size": 4864}
    sizes |= {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
    tiny.edit_json(tmp_path / "config.json", model_type="qwen2", dtype="bfloat16", **sizes)
    printed = command("inspect", tmp_path, "--kv-cache-memory", "12MiB").stdout
    for fact in ("native, as", "706.6 MiB", "12.0 KiB a token", "1024 of 32768 tokens"):
        assert fact in printed

    tiny.edit_json(
        tmp_path / "config.json",
        model_type="cohere",
        num_hidden_layers=400,
        intermediate_size=2**18,
    )
    printed = command("inspect", tmp_path).stdout
    assert "torch, as its architecture is 'cohere'" in printed
    assert "none, as the model needs" in printed


def test_a_terminal_without_a_character_gets_its_escape(scripted):
    result = command("run", scripted("naïve", "</s>"), "Hi", PYTHONIOENCODING="ascii")
    assert result.stdout == "na\\xefve\n"
