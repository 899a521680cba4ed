import logging

import pytest

from causeway import LLM, LoadError
from causeway.base import machine
from causeway.base.options import read_options


def test_variables_set_what_arguments_do_not(monkeypatch):
    monkeypatch.setenv("CAUSEWAY_THREADS", "3")
    monkeypatch.setenv("CAUSEWAY_KV_CACHE_MEMORY", "2MiB")
    monkeypatch.setenv("CAUSEWAY_DTYPE", "float16")
    options = read_options({"dtype": "float32"})
    assert (options.threads, options.kv_cache_memory, options.dtype) == (3, 2**21, "float32")


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("CAUSEWAY_THREADS", "many")
    with pytest.raises(LoadError, match=r"CAUSEWAY_THREADS must be a whole number .*'many'"):
        read_options({})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": 2}, "unknown option 'thread'; did you mean 'threads'"),
        ({"dtype": "fp8"}, "dtype must be auto, float32"),
        ({"max_context": 9999}, "the model has only 2048 positions"),
        ({"max_context": 2000, "kv_cache_memory": "64KiB"}, "lower max_context, or raise"),
        ({"kv_cache_memory": "900TB"}, "lower it or leave it out"),
        ({"revision": "main"}, "revision is for Hub models"),
        ({"chat_template": "missing.jinja"}, "chat_template must be a Jinja template or"),
    ],
)
def test_a_bad_option_says_what_to_do(tiny_folder, options, message):
    with pytest.raises(LoadError, match=message):
        LLM(tiny_folder, **options)


def test_a_small_cache_shortens_the_context_and_says_so(tiny_folder, caplog):
    llm = LLM(tiny_folder, kv_cache_memory="64KiB")
    assert "so the context is 128" in caplog.text
    assert len(llm.generate([5] * 100, eos_token_id=[]).tokens) == 28


def test_a_model_too_big_for_memory_is_refused_before_it_loads(tiny_folder, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 2**20)
    with pytest.raises(LoadError, match=r"needs 256\.\d MiB of memory and 1.0 MiB is free: use"):
        LLM(tiny_folder)


def test_start_up_logs_one_line(tiny_folder, isa, caplog):
    with caplog.at_level(logging.INFO, "causeway"):
        LLM(tiny_folder, threads=2)
    assert caplog.messages == [
        f"{tiny_folder}: native runner, {isa}, 2 threads, f32 weights, context 2048"
    ]
