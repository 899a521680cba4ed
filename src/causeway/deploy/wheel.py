"""The installed Causeway, packed as a wheel again. It needs no source tree and no compiler."""

import base64
import hashlib
import io
import re
import zipfile
from dataclasses import dataclass
from importlib.metadata import Distribution
from pathlib import Path

import causeway

_DESCRIBING = re.compile(r"[^/]+\.dist-info/(METADATA|WHEEL|entry_points\.txt|licenses/.+)")


@dataclass(frozen=True)
class Wheel:
    version: str
    tags: list[str]
    name: str
    content: bytes


def _contents(installed: Distribution) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """The package's files and its metadata's. An editable install keeps the kernels apart."""
    root = Path(causeway.__file__).parent
    paths = {f"causeway/{path.relative_to(root).as_posix()}": path for path in root.rglob("*")}
    about = {}
    for file in installed.files or ():
        if file.parts[0] == "causeway":
            paths[file.as_posix()] = Path(file.locate())
        elif found := _DESCRIBING.fullmatch(file.as_posix()):
            about[found[1]] = file.read_binary()
    package = {
        name: path.read_bytes()
        for name, path in sorted(paths.items())
        if path.is_file() and "__pycache__" not in name
    }
    return package, about


def _record(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def repack(installed: Distribution) -> Wheel:
    """Its version has a local label, which PyPI forbids: nothing there can be taken for it."""
    files, about = _contents(installed)
    label = hashlib.sha256("".join(_record(*file) for file in files.items()).encode()).hexdigest()
    version = f"{installed.version.partition('+')[0]}+h{label[:10]}"
    about["METADATA"] = re.sub(
        rb"(?m)^Version: .*$", f"Version: {version}".encode(), about["METADATA"], count=1
    )
    stem = f"causeway_lm-{version}"
    files |= {f"{stem}.dist-info/{name}": content for name, content in sorted(about.items())}
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join([*(_record(*file) for file in files.items()), f"{record},,\n"]).encode()

    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)  # undated, so that the same files make the same wheel
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    tags = re.findall(r"(?m)^Tag: (\S+)", about["WHEEL"].decode())
    parts = zip(*(tag.split("-") for tag in tags), strict=True)
    joined = "-".join(".".join(sorted(set(part))) for part in parts)
    return Wheel(version, tags, f"{stem}-{joined}.whl", packed.getvalue())
