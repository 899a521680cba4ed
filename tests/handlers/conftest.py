import pytest


@pytest.fixture
def params_of():
    """The prompt and the rules that a handler hands to the engine for a payload."""

    def first_sequence(handler, payload):
        sequence = handler._service.prepare(handler._dialect.parse(payload).request).sequences[0]
        return "".join(map(handler._service.vocabulary.text_of, sequence.tokens)), sequence.params

    return first_sequence


@pytest.fixture(scope="module", params=["native", "torch", "gpu"], autouse=True)
def runner(request):
    """The contract holds on each."""
    if request.param != "native":
        pytest.importorskip("transformers")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAUSEWAY_RUNNER", request.param)
        if request.param == "gpu":
            from tests.support.gpu import use_gpu_runner

            use_gpu_runner(patch, "torch")
        yield request.param
