"""A request's images: processed on its caller's thread, and encoded on a thread of their own."""

import contextlib
import functools
import hashlib
import importlib.util
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from collections.abc import Sequence as ListOf
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from causeway.base.errors import CausewayError, LoadError, RequestError, first_line, install_hint
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.engine.sequence import Sequence
from causeway.runners.base import Capacity, blocks_for, blocks_spanned
from causeway.runners.discovery import has_torch
from causeway.service.adapters import Version
from causeway.text.messages import Image, Parts
from causeway.text.template import ChatTemplate

if TYPE_CHECKING:  # they need torch
    from causeway.runners.transformers.processor import Processor
    from causeway.runners.transformers.vision import Features, Tower

_CACHE_BYTES = 256 * 2**20  # of embeddings, for further questions about the same images


@dataclass(eq=False)
class Picture:
    """An image that the processor has seen. Requests with the same image share one."""

    # Its digest, the adapter that encodes it, and the cache's salt. Empty if it came encoded.
    key: tuple[Any, ...]
    text: str
    inputs: Mapping[str, Any] = field(default_factory=dict)  # until it is encoded
    features: "Features | None" = None
    adapter: Version | None = None  # whose tower encodes it, until then too

    @property
    def memory(self) -> int:
        return sum(getattr(value, "nbytes", 0) for value in self.inputs.values())


class Images:
    def __init__(
        self,
        checkpoint: Checkpoint,
        options: Options,
        template: ChatTemplate,
        capacity: Capacity,
        device: str,
    ) -> None:
        self._checkpoint = checkpoint
        self._options = options
        self._template = template
        self._capacity = capacity
        self._device = device
        self._plain = Version(-1, None, None)  # has the tower of the base
        self._processing = threading.RLock()  # one image at a time, which bounds the memory
        self._encoding = threading.Lock()
        self._remembering = threading.Lock()
        self._pictures: WeakValueDictionary[object, Picture] = WeakValueDictionary()
        self._recent: OrderedDict[Picture, int] = OrderedDict()  # keeps them among those
        self.encoder = ThreadPoolExecutor(1, "causeway-images")

    @property
    def placeholder(self) -> str:
        with self._processing:
            return self._processor.placeholder

    def text_of(self, image: Image) -> str:
        return str((image.picture or self.process(image)).text)

    def process(self, image: Image, adapter: Version | None = None, salt: str = "") -> Picture:
        picture: Picture | None = image.picture
        if picture is None or picture.key:  # otherwise it came encoded
            _ = self.placeholder  # refuses a model that takes no images, before any is fetched
            own = adapter if adapter and adapter.changes_towers else self._plain
            if picture is None or picture.key[1:] != (own.number, salt):
                picture = image.picture = self._picture(image, own, salt)
        return picture

    def _picture(self, image: Image, adapter: Version, salt: str) -> Picture:
        from causeway.service import image_files

        file = image_files.read(image.source, image.name, self._options)
        decode = functools.partial(image_files.decode, file, image.name, self._options)
        if isinstance(file, bytes):
            content = file
        else:
            pixels = decode().convert("RGBA")
            content = repr((pixels.size, file.mode)).encode() + pixels.tobytes()
        key = (hashlib.sha256(content).digest(), adapter.number, salt)
        if picture := self._pictures.get(key):
            return picture
        with self._processing:
            if picture := self._pictures.get(key):
                return picture
            try:
                text, inputs = self._processor.process(decode())
            except RequestError:
                raise
            except Exception as error:  # such as for an image that is one pixel high
                cause = f"the model's processor refused {image.name} ({first_line(error)})"
                raise RequestError(f"{cause}: send another image", image.name) from None
            picture = self._pictures[key] = Picture(key, text, inputs, adapter=adapter)
            return picture

    def encode(self, picture: Picture, check: Callable[[], None]) -> None:
        if picture.adapter:
            (picture.features,) = self.run_tower(picture.inputs, picture.adapter, check)
            picture.inputs, picture.adapter = {}, None

    def run_tower(
        self, inputs: Mapping[str, Any], adapter: Version, check: Callable[[], None] = lambda: None
    ) -> list["Features"]:
        with self._encoding, self._explained():
            return self.tower_of(adapter).encode(inputs, check)

    def place(self, sequence: Sequence, pictures: ListOf[Picture]) -> None:
        """Give a sequence the spans of its pictures, which have been encoded."""
        found = [picture.features for picture in pictures if picture.features]
        placeholders = frozenset[int]().union(*(one.placeholders for one in found))
        places = [at for at, token in enumerate(sequence.tokens) if token in placeholders]
        stand_ins = [token for one in found for token in one.stand_ins]
        if len(places) != len(stand_ins):
            raise RequestError("the text holds a token that stands for an image: take it out")
        for at, token in zip(places, stand_ins, strict=True):
            sequence.tokens[at] = token
        spans, capacity = [], self._capacity
        for span in (span for one in found for span in one.spans):
            spans.append(replace(span, start=places[0]))
            del places[: len(span.embeddings)]
            pages = blocks_spanned(capacity.window) + blocks_for(len(span.embeddings))
            if any(span.sees_ahead) and 0 < capacity.window_pages < pages:
                raise RequestError("an image does not fit the KV cache: raise kv_cache_memory")
        sequence.params = replace(sequence.params, spans=tuple(spans))

    def remember(self, picture: Picture) -> None:
        """Keep an encoded picture after its requests have ended. Any thread may call this."""
        with self._remembering:
            self._recent.pop(picture, None)
            if picture.key and picture.features:
                self._recent[picture] = picture.features.size
            while sum(self._recent.values()) > _CACHE_BYTES:
                self._recent.popitem(last=False)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            if "vision_config" not in self._checkpoint.config:
                raise LoadError("it has no vision tower")
            if not (has_torch() and importlib.util.find_spec("PIL")):
                raise CausewayError(
                    f"images need transformers and Pillow: {install_hint('vision')}"
                )
            if not self._capacity.takes_images:
                raise LoadError("its text model has attention of its own")
            yield
        except LoadError as error:
            raise RequestError(f"this model takes no images, as {error}: leave them out") from None

    @functools.cached_property
    def _processor(self) -> "Processor":
        with self._explained():
            from causeway.runners.transformers.processor import Processor

            message = {"role": "user", "content": Parts.of([Image(None, ""), "a"])}
            sample = self._template.render([message], {}) if self._template.exists else ""
            return Processor(self._checkpoint, self._options.trust_remote_code, sample)

    def tower_of(self, version: Version) -> "Tower":
        from causeway.runners.transformers.apart import Apart
        from causeway.runners.transformers.vision import Tower

        own = version if version.changes_towers else self._plain
        if own.tower is None:
            options = self._options.model_copy(update={"quantize": None})
            own.tower = Tower(Apart.load(self._checkpoint, options, self._device, own.adapter))
        tower: Tower = own.tower
        return tower
