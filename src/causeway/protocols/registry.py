"""The protocols that a server speaks."""

from causeway.protocols import (
    adapters,
    anthropic,
    endpoints,
    openai,
    ranking,
    sagemaker,
    score,
    solve,
    tgi,
    tokens,
    vertex,
)
from causeway.protocols.base import Protocol


def all_protocols() -> list[Protocol]:
    return [
        vertex.protocol(),  # first, since Vertex may name any path
        endpoints.PROTOCOL,
        score.PROTOCOL,
        ranking.PROTOCOL,
        adapters.PROTOCOL,
        solve.PROTOCOL,
        tgi.PROTOCOL,
        tokens.PROTOCOL,
        anthropic.PROTOCOL,  # before OpenAI's, which claims all of /v1/
        openai.PROTOCOL,
        sagemaker.PROTOCOL,
    ]
