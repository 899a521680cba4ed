"""OpenAI's client, and what the scripted server says to it."""

from typing import Literal

import openai
import pydantic

HI = [{"role": "user", "content": "Hi"}]
SAID = "Why?\nIt is 🦙 END"


def client(server, **options):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, **options)


def strict(server):
    return client(server, _strict_response_validation=True)


class Weather(pydantic.BaseModel, extra="forbid"):
    # Closed, or so small a model would add keys until it ran out of tokens.
    city: Literal["Paris", "Rome"]
    unit: Literal["C", "F"]
