"""Finding a model's files, on disk or on the Hub."""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from causeway.base.errors import LoadError, first_line

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
_SHAPING_FILES = ["*config.json", "tokenizer.json", "*model*.safetensors", "*model*.bin"]
_OTHER_WEIGHTS = [
    *("*.onnx*", "onnx/*", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.mlmodel"),
    *("coreml/*", "openvino/*", "original/*", "runs/*", "*optimizer.pt"),
]
GGUF = (
    "in GGUF, llama.cpp's format, which Causeway does not read: give the safetensors checkpoint "
    "that it was made from, with quantize set to int8 or int4 for a smaller model"
)
_SAMPLES = 512
_SAMPLE_BYTES = 2**14
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Hub:
    """How to reach the Hub, in the words of huggingface_hub's downloads."""

    token: str | None = field(default=None, repr=False)
    cache_dir: str | Path | None = None
    local_files_only: bool = False
    force_download: bool = False


@dataclass(frozen=True)
class Folder:
    """A model's files. From the Hub, the small ones come at once and the rest when fetched."""

    name: str
    path: Path
    commit: str | None = None  # of a model on the Hub
    hub: Hub = Hub()
    subfolder: str = ""  # of the repository; `path` ends with it

    @classmethod
    def find(
        cls,
        model: str | os.PathLike[str],
        revision: str | None = None,
        hub: Hub | None = None,
        subfolder: str = "",
    ) -> "Folder":
        name = os.fspath(model) or "."
        path = Path(name).expanduser()
        hub = hub or Hub()
        if os.path.isdir(path):
            if revision:
                raise LoadError(f"revision is for Hub models, but {name} is a folder: leave it out")
            if subfolder:
                return cls.find(path / subfolder, hub=hub)
            return cls(name, path, hub=hub)
        if name.lower().endswith(".gguf"):
            raise LoadError(f"{name} is {GGUF}")
        if os.path.exists(path):
            raise LoadError(f"{name} is a file: give the folder that holds config.json")
        if not isinstance(model, str) or not _HUB_ID.fullmatch(name):
            raise LoadError(f"there is no folder {name}: give a model's folder or its Hub id")
        snapshot = _download(name, revision, hub, subfolder, _SMALL_FILES)
        return cls(name, snapshot / subfolder, snapshot.name, hub, subfolder)

    @property
    def on_hub(self) -> bool:
        return self.commit is not None

    def fetch(self, *patterns: str) -> None:
        """Make sure that the files which match are here, from the same commit as the others."""
        if self.on_hub and (self.hub.force_download or not all(map(self.has, patterns))):
            _download(self.name, self.commit, self.hub, self.subfolder, patterns, progress=True)

    def fetch_folder(self, name: str) -> None:
        """A subfolder of small files, which the model need not have."""
        if self.on_hub and not (self.path / name).is_dir():
            _download(self.name, self.commit, self.hub, self.subfolder, [f"{name}/*"], ignored=())

    def fetch_all(self) -> None:
        """Subfolders too, but not other frameworks' copies of the weights."""
        self.fetch("*.safetensors")
        if self.on_hub:
            spare = [*_OTHER_WEIGHTS, *["*pytorch_model*"] * any(self.path.glob("*.safetensors"))]
            _download(self.name, self.commit, self.hub, self.subfolder, ["*"], True, spare)

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def fingerprint(self) -> str:
        """Of the files that shape a model's replies. Weights are sampled, as they may be huge."""
        digest = hashlib.sha256()
        files = sorted(file for pattern in _SHAPING_FILES for file in self.path.glob(pattern))
        has_safetensors = any(file.suffix == ".safetensors" for file in files)
        for path in (file for file in files if not (has_safetensors and file.suffix == ".bin")):
            size = path.stat().st_size
            digest.update(f"{path.name} {size}".encode())
            with path.open("rb") as file:
                for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()

    def read_text(self, name: str) -> str:
        try:
            data = (self.path / name).read_bytes()
            refuse_lfs_pointer(self.path / name)
            return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
        except (OSError, UnicodeError) as error:
            raise LoadError(f"cannot read {name} of {self.name}: {error}") from None

    def read_json(self, name: str, kind: type = dict) -> Any:
        """The file's object or list, or an empty one if there is no such file."""
        if not self.has(name):
            return kind()
        try:
            value = json.loads(self.read_text(name))
        except ValueError as error:
            raise LoadError(f"{name} of {self.name} is not JSON ({error}): restore it") from None
        if not isinstance(value, kind):
            wanted = "list" if kind is list else "object"
            raise LoadError(f"{name} of {self.name} is not a JSON {wanted}: restore it")
        return value


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        head = file.read(len(_LFS_POINTER))
    if head == _LFS_POINTER:
        raise LoadError(
            f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder"
        )


def _download(
    name: str,
    revision: str | None,
    hub: Hub,
    subfolder: str,
    patterns: Sequence[str],
    progress: bool = False,
    ignored: Sequence[str] = ("*/*",),
) -> Path:
    import huggingface_hub  # slow to import, and a folder does not need it
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

    try:
        found = huggingface_hub.snapshot_download(
            name,
            revision=revision,
            **asdict(hub),
            allow_patterns=[posixpath.join(subfolder, pattern) for pattern in patterns],
            ignore_patterns=[posixpath.join(subfolder, pattern) for pattern in ignored],
            tqdm_class=None if progress else Silent,
        )
        return Path(found)
    except Exception as error:
        if cached := getattr(error, "snapshot_path", None):
            # Offline, after a download that left files out. Whatever needs one of them says so.
            return Path(cached)
        causes = (error, error.__cause__)  # a refusal may come wrapped in "not in the cache"
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            problem = (
                f"{name} is gated: accept its terms at https://huggingface.co/{name}, "
                "then set HF_TOKEN to a token of that account"
            )
        elif isinstance(error, errors.RevisionNotFoundError):
            problem = f"{name} has no revision {revision!r}: give a branch, tag or commit of it"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            problem = (
                f"{name} is neither a folder nor a model on the Hub: "
                "check the spelling, or set HF_TOKEN if it is private"
            )
        else:
            problem = (
                f"{name} is not a folder, is not in the Hub cache and could not be downloaded: "
                f"check the name, the network and HF_HUB_OFFLINE ({first_line(error)})"
            )
        raise LoadError(problem) from error
