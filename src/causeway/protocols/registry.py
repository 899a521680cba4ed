"""The protocols that a server speaks."""

from causeway.protocols import endpoints, openai, sagemaker, score, solve, tgi, vertex
from causeway.protocols.base import Protocol


def all_protocols() -> list[Protocol]:
    return [
        vertex.protocol(),  # first, since Vertex may name any path
        endpoints.PROTOCOL,
        score.PROTOCOL,
        solve.PROTOCOL,
        tgi.PROTOCOL,
        openai.PROTOCOL,
        sagemaker.PROTOCOL,
    ]
