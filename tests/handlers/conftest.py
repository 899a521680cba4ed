import pytest


@pytest.fixture
def rules_of():
    """The prompt and the rules that a handler hands to the engine for a payload."""

    def first_sequence(handler, payload):
        sequence = handler._service.prepare(handler._parse(payload).request).sequences[0]
        return handler._service.vocabulary.tokenizer.decode(sequence.tokens, False), sequence.rules

    return first_sequence
