"""What people write around `from_pretrained` and `generate`, against transformers and PEFT."""

import json
import shutil

import pytest

import causeway
from causeway import LoadError
from causeway.checkpoint.formats.safetensors import _Stored
from testbed import tokenizers
from tests.compat.styles import FLOAT32, GREEDY
from tests.support import DISTILGPT2, oracle
from tests.support.adapters import KINDS, train

peft = pytest.importorskip("peft")
torch, transformers = oracle.torch, oracle.transformers
IDS = torch.tensor([[5, 6, 7, 20, 9]])
LIBRARIES = [(causeway, causeway), (transformers, peft)]
load = causeway.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return oracle.build(tmp_path_factory.mktemp("base"), "llama", **oracle.AWKWARD)


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for kind in ("plain", "rslora", "saved modules", "added tokens", "dora"):
        train(base, folder / kind, **KINDS[kind])
    return folder


@pytest.fixture(scope="module")
def model(base):
    return load(base, **FLOAT32)


def logits(model):
    with torch.no_grad():
        return model(input_ids=IDS).logits


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def on_both(idiom):
    assert_close(*(idiom(*libraries) for libraries in LIBRARIES))


@pytest.mark.parametrize("kind", ["plain", "saved modules", "added tokens", "dora"])
def test_resize_then_adapter_then_merge(base, adapters, kind, options, monkeypatch):
    monkeypatch.setenv("CAUSEWAY_RUNNER", options["runner"])

    def idiom(lib, peft):
        config = peft.PeftConfig.from_pretrained(adapters / kind)
        model = lib.AutoModelForCausalLM.from_pretrained(config.base_model_name_or_path, **FLOAT32)
        model.resize_token_embeddings(KINDS[kind].get("rows", oracle.VOCABULARY))
        model = peft.PeftModel.from_pretrained(model, adapters / kind).merge_and_unload().eval()
        return logits(model), model.generate(IDS, **GREEDY)

    on_both(idiom)


@pytest.mark.parametrize("second", ["rslora", "saved modules"])
def test_switching_adapters(base, adapters, second, options, monkeypatch):
    monkeypatch.setenv("CAUSEWAY_RUNNER", options["runner"])

    def idiom(lib, peft):
        model = lib.AutoModelForCausalLM.from_pretrained(base, **FLOAT32)
        model = peft.PeftModel.from_pretrained(model, adapters / "plain", adapter_name="one")
        model.load_adapter(adapters / second, adapter_name="two")
        seen = [logits(model)]
        model.set_adapter("two")
        with model.disable_adapter():
            seen.append(logits(model))
        seen.append(logits(model))
        model.set_adapter("one")
        return [*seen, logits(model)]

    on_both(idiom)


def test_an_adapter_folder_is_loaded_in_three_ways(adapters):
    folder = adapters / "rslora"
    expected = logits(peft.AutoPeftModelForCausalLM.from_pretrained(folder, **FLOAT32))
    auto = causeway.AutoPeftModelForCausalLM.from_pretrained(folder, **FLOAT32)
    twice = causeway.PeftModel.from_pretrained(load(folder, **FLOAT32), folder, device_map="auto")
    for model in (auto, load(folder, **FLOAT32), twice):
        assert_close(logits(model), expected)


@pytest.mark.parametrize("kind", ["plain", "added tokens"])
def test_a_base_is_read_once(base, adapters, kind, options, monkeypatch):
    model = load(base, **options)
    read, matrices = _Stored.read, []

    def watched(tensor, *rows):
        if tensor.shard.path.parent == base and len(tensor.shape) > 1:
            matrices.append(tensor)
        return read(tensor, *rows)

    monkeypatch.setattr(_Stored, "read", watched)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", None)
    model.resize_token_embeddings(KINDS[kind].get("rows"))
    logits(causeway.PeftModel.from_pretrained(model, adapters / kind))
    is_changed = kind != "plain" and model._service.runner.description.startswith("torch")
    assert bool(matrices) == is_changed  # there, packed tables cannot be changed


def test_a_model_outlives_an_adapter_that_does_not_fit(base, tmp_path, options):
    deeper = oracle.build(tmp_path / "deeper", "llama", **oracle.AWKWARD | {"num_hidden_layers": 3})
    train(deeper, tmp_path / "tuned", **KINDS["plain"])
    model = load(base, **options)
    with pytest.raises(LoadError, match="does not fit"):
        causeway.PeftModel.from_pretrained(model, tmp_path / "tuned")
    assert_close(logits(model), logits(oracle.load(base)))


def test_mistakes_with_adapters_name_the_way_out(base, adapters):
    with pytest.raises(ValueError, match=r"has no adapter_config\.json"):
        causeway.PeftConfig.from_pretrained(base)
    merged = load(adapters / "plain").merge_and_unload()
    with pytest.raises(LoadError, match="on top of a merged one"):
        causeway.PeftModel.from_pretrained(merged, adapters / "rslora")


@pytest.mark.parametrize("rows", [300, 340])
def test_resizing_alone(base, rows, options, monkeypatch):
    monkeypatch.setenv("CAUSEWAY_RUNNER", options["runner"])

    def idiom(lib, _):
        model = lib.AutoModelForCausalLM.from_pretrained(base, **FLOAT32)
        model.resize_token_embeddings(rows)
        assert model.get_input_embeddings().weight.shape[0] == model.config.vocab_size == rows
        with torch.no_grad():
            return model(IDS).logits

    on_both(idiom)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_family_that_is_not_native_is_rounded_too(tmp_path, bits):
    pytest.importorskip("bitsandbytes")
    folder = oracle.build(
        tmp_path, "opt", hidden_size=64, ffn_dim=128, num_hidden_layers=1, num_attention_heads=2
    )

    def idiom(lib, _):
        config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
        return logits(lib.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config))

    ours, theirs = (idiom(*libraries) for libraries in LIBRARIES)
    exact = logits(oracle.load(folder))
    # At 4 bits the weights are bitsandbytes' own. At 8 they are ours, and as near to the model's.
    near, far = (theirs, exact) if bits == 4 else (exact, theirs)
    assert 0 < (ours - near).std() < (far - near).std() * (0.25 if bits == 4 else 1.5)


def test_where_the_files_are(base, tmp_path):
    shutil.copytree(base, tmp_path / "checkpoint-5")
    found = load(
        tmp_path, subfolder="checkpoint-5", offload_folder="x", local_files_only=True, **FLOAT32
    )
    assert_close(logits(found), logits(oracle.load(base)))
    with pytest.raises(LoadError, match="not in the Hub cache"):
        load(DISTILGPT2, cache_dir=tmp_path / "empty", local_files_only=True)


def test_a_config_and_its_keys_change_the_model(base, options, monkeypatch):
    monkeypatch.setenv("CAUSEWAY_RUNNER", options["runner"])

    def idiom(lib, _):
        config = transformers.AutoConfig.from_pretrained(base)
        config.rms_norm_eps = 0.5
        given = ({"config": config}, {"rms_norm_eps": 0.2, "use_cache": False})
        return [
            logits(lib.AutoModelForCausalLM.from_pretrained(base, **one, **FLOAT32))
            for one in given
        ]

    on_both(idiom)


def test_max_memory_bounds_the_cache(base):
    assert (
        load(base, max_memory={0: "1GiB", "cpu": "300MiB"})._service.options.kv_cache_memory
        < 44 * 2**20
    )
    with pytest.raises(LoadError, match="within max_memory"):
        load(base, max_memory={"cpu": "1MiB"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variant": "fp16"}, "cannot take variant: load it with transformers"),
        ({"tp_plan": "auto"}, "device_map='auto' spreads"),
        ({"local_file_only": True}, "did you mean 'local_files_only'"),
        ({"colour": 1}, "unknown option 'colour': correct it"),
    ],
)
def test_arguments_that_are_refused(base, arguments, message):
    with pytest.raises(LoadError, match=message):
        load(base, **arguments)


def test_moving_and_converting(base):
    model = load(base).half().cpu()
    parameter = next(model.parameters())
    assert (parameter.device.type, parameter.dtype) == ("cpu", torch.float16)
    assert parameter.numel() == oracle.load(base).num_parameters()
    assert_close(logits(model), logits(load(base, dtype="float16")))
    assert_close(logits(model.float()), logits(oracle.load(base)))


def test_a_compiled_model(model):
    compiled = torch.compile(model)
    assert_close(compiled.generate(IDS, **GREEDY), model.generate(IDS, **GREEDY))
    assert_close(logits(compiled), logits(model))


def test_a_generation_config_as_keywords(base):
    model = load(base, **FLOAT32)
    config = model.generation_config
    config.max_new_tokens, config.repetition_penalty, config.my_own_key = 7, 1.4, 1
    expected = oracle.load(base).generate(IDS, generation_config=config)
    assert_close(model.generate(IDS, **config.to_dict()), expected)


def test_the_last_hidden_states(base, options, monkeypatch):
    monkeypatch.setenv("CAUSEWAY_RUNNER", options["runner"])

    def idiom(lib, _):
        model = lib.AutoModelForCausalLM.from_pretrained(base, **FLOAT32)
        with torch.no_grad():
            states = model(IDS, output_hidden_states=True).hidden_states
        made = model.generate(
            IDS, **GREEDY, output_hidden_states=True, return_dict_in_generate=True
        )
        return len(states), states[-1], [step[-1] for step in made.hidden_states]

    on_both(idiom)


def test_transition_scores(base):
    def idiom(lib, _):
        model = lib.AutoModelForCausalLM.from_pretrained(base, **FLOAT32)
        made = model.generate(IDS, **GREEDY, output_scores=True, return_dict_in_generate=True)
        return model.compute_transition_scores(made.sequences, made.scores, normalize_logits=True)

    on_both(idiom)


def test_scores_do_not_change_a_seeded_reply(model):
    def sample(**more):
        torch.manual_seed(3)
        return model.generate(IDS, do_sample=True, top_p=0.9, return_dict_in_generate=True, **more)

    assert_close(sample().sequences, sample(output_scores=True).sequences)


def test_transformers_own_pipeline_takes_our_model(base, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    ours, theirs = (
        transformers.pipeline("text-generation", model=one, tokenizer=tokenizer)("Hi", **GREEDY)
        for one in (model, oracle.load(base))
    )
    assert ours == theirs


@pytest.mark.parametrize("for_task", [None, {"text-generation": {"max_length": 9}}])
def test_the_pipelines_defaults_are_the_installed_transformers(base, tmp_path, for_task):
    folder = tokenizers.save(tokenizers.byte_level(), shutil.copytree(base, tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"task_specific_params": for_task}))

    def lengths_and_variety(lib):
        pipe = lib.pipeline("text-generation", model=str(folder), return_tensors=True)
        made = [pipe("Hi", suppress_tokens=[2])[0]["generated_token_ids"] for _ in range(2)]
        return len(made[0]), made[0] == made[1]

    assert lengths_and_variety(causeway) == lengths_and_variety(transformers)


def test_either_library_puts_an_adapter_on_the_others_model(base, adapters):
    expected = logits(peft.PeftModel.from_pretrained(oracle.load(base), adapters / "plain"))
    for lib, model in ((causeway, oracle.load(base)), (peft, load(base, **FLOAT32))):
        assert_close(logits(lib.PeftModel.from_pretrained(model, adapters / "plain")), expected)
