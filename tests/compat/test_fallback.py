"""Every name of transformers, and what its own code does where the engine cannot."""

import pytest

import causeway
from tests.compat.styles import FLOAT32, GREEDY
from tests.runners.transformers import architectures
from tests.support import oracle, python

torch, transformers = oracle.torch, oracle.transformers
IDS = torch.tensor([[5, 6, 7, 20, 9]])
CACHE = "past_key_values" if oracle.IS_V4 else "cache"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return oracle.build(tmp_path_factory.mktemp("base"), "llama", **oracle.AWKWARD)


def beams(model):
    return model.generate(IDS, num_beams=3, max_new_tokens=4, num_return_sequences=2)


def inner_states(model):
    states = model(IDS, output_hidden_states=True).hidden_states
    return states[1], torch.stack(states), torch.stack(states[-2:])


def embeddings(model):
    given = model.get_input_embeddings()(IDS) * 2
    return model(inputs_embeds=given).logits, model.generate(inputs_embeds=given, **GREEDY)


def own_decoding_loop(model):
    first = model(IDS)
    return model(IDS[:, :1], **{CACHE: getattr(first, CACHE)}).logits


def allowed_tokens(model):
    return model.generate(IDS, prefix_allowed_tokens_fn=lambda *_: [8, 9], **GREEDY)


def changed_layers(model):
    model.model.layers[0].mlp.up_proj.weight.data *= 3
    return model(IDS).logits, model.generate(IDS, **GREEDY)


@pytest.mark.parametrize(
    "idiom", [beams, inner_states, embeddings, own_decoding_loop, allowed_tokens, changed_layers]
)
def test_it_is_done_as_transformers_does_it_and_said_once(base, idiom, caplog):
    ours = causeway.LlamaForCausalLM.from_pretrained(base, **FLOAT32)
    theirs = oracle.load(base)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(idiom(ours), idiom(theirs), atol=1e-3, rtol=0)
    said = [record.message for record in caplog.records if record.name == "causeway"]
    assert len(said) == len(set(said)) == 1
    assert "transformers" in said[0]


def test_a_remote_models_own_method(tmp_path):
    folder = architectures.build(tmp_path, architectures.REMOTE)
    (file,) = (path for path in folder.glob("*.py") if "ForCausalLM" in path.read_text())
    chat = "\n    def chat(self, ids):\n        return self(ids).logits.argmax(-1)\n"
    file.write_text(file.read_text() + chat)
    ours, theirs = (
        lib.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **FLOAT32)
        for lib in (causeway, transformers)
    )
    assert ours.chat(IDS).tolist() == theirs.chat(IDS).tolist()
    assert not hasattr(ours, "colour")


def test_other_names_are_transformers_and_pefts_own():
    from causeway import AutoTokenizer, LoraConfig, TextIteratorStreamer

    assert (AutoTokenizer, TextIteratorStreamer) == (
        transformers.AutoTokenizer,
        transformers.TextIteratorStreamer,
    )
    assert LoraConfig.__module__.startswith("peft.")
    assert not hasattr(causeway, "NoSuchName")


def test_importing_causeway_imports_neither():
    code = "import sys; from causeway import LLM, runners; print('torch' in sys.modules)"
    assert python("-c", code).stdout == "False\n"


def test_a_model_that_is_not_causal_is_left_to_transformers(tmp_path):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 30}
    kind = transformers.BertForSequenceClassification
    kind(transformers.BertConfig(**sizes)).save_pretrained(tmp_path)
    assert type(causeway.AutoModelForSequenceClassification.from_pretrained(tmp_path)) is kind
