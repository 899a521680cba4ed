"""Warnings about the hosting runtime's transformers."""

import pytest

from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.deploy import runtime
from testbed import tiny
from tests.support import oracle


def test_what_it_cannot_load_is_named(tmp_path):
    def warnings():
        return list(runtime.obstacles(Checkpoint.open(tmp_path, Options()), True))

    tiny.random_model(tmp_path)
    assert warnings() == []
    tiny.edit_json(tmp_path / "config.json", model_type="gpt_oss")
    tiny.edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    architecture, tokenizer = warnings()
    assert ("'gpt_oss'" in architecture, "tokenizer" in tokenizer) == (True, True)


@pytest.mark.skipif(oracle.transformers.__version__ != runtime.TRANSFORMERS, reason="not its own")
def test_the_list_is_that_of_its_transformers():
    auto = oracle.transformers.models.auto.modeling_auto
    kinds = (
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    assert {*kinds[0], *kinds[1]} == runtime.MODEL_TYPES
