"""A hand-written handler, as people deploy them."""

from transformers import pipeline


class EndpointHandler:
    def __init__(self, path=""):
        self.pipe = pipeline("text-generation", model=path, torch_dtype="float32")

    def __call__(self, data):
        return self.pipe(data["inputs"], max_new_tokens=16, do_sample=False)
