"""Which files of a model's folder an endpoint needs.

A training folder also holds optimiser states, logs and secrets, so only known files are chosen.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from causeway.checkpoint.folder import Folder
from causeway.checkpoint.pooling import MODULES
from causeway.math.calibration import FILE_NAME

_WEIGHTS = ("model*.safetensors*", "adapter_model.safetensors")
_PICKLED = ("pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_model.bin")
_OTHERS = (
    *("config.json", "generation_config.json", "adapter_config.json", "quantize_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("*.model", "*.tiktoken", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.j*", "additional_chat_templates/*.jinja", "*processor_config.json"),
    *(MODULES, "sentence_bert_config.json", "config_sentence_transformers.json", FILE_NAME),
    *("README.md", "LICENSE*", "NOTICE*"),
)
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w*)\s+import\s+\(?\s*(\w+)", re.M)


def model_files(path: Path) -> set[Path]:
    folder = Folder.find(path)
    patterns = list(_OTHERS)
    for inside in {"", *(module["path"] for module in folder.read_json(MODULES, list))}:
        is_safe = any(any((path / inside).glob(pattern)) for pattern in _WEIGHTS)
        names = ("config.json", *(_WEIGHTS if is_safe else _PICKLED))
        patterns += [str(Path(inside, name)) for name in names]
    found = {file for pattern in patterns for file in path.glob(pattern) if file.is_file()}
    code = list(_named_modules(folder))
    while code:
        if (file := path / f"{code.pop()}.py").is_file() and file not in found:
            found.add(file)
            code += [a or b for a, b in _RELATIVE_IMPORT.findall(folder.read_text(file.name))]
    return {file for file in found if ".." not in file.relative_to(path).parts}


def _named_modules(folder: Folder) -> Iterator[str]:
    """Yield the Python modules that the checkpoint names as its own code."""
    for name in ("config.json", "tokenizer_config.json"):
        classes = str(folder.read_json(name).get("auto_map") or "")
        yield from re.findall(r"'(\w+)\.\w+'", classes)
