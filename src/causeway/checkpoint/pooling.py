"""How a checkpoint's sentence-transformers files say that hidden states become one embedding."""

from dataclasses import dataclass

from causeway.base.errors import RequestError
from causeway.checkpoint.folder import Folder

MODULES = "modules.json"
# By the ends of the keys that older files switch them on with, in the order they are joined in.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("lasttoken",)
    normalize: bool = False
    prompt: str = ""  # goes before each text

    @classmethod
    def read(cls, folder: Folder) -> "Pooling":
        if not folder.has(MODULES):
            return cls()
        listed = folder.read_json(MODULES, list)
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
        if others := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise RequestError(
                f"this checkpoint's embeddings need a {min(others)} module, which Causeway lacks: "
                "use sentence-transformers"
            )
        folder.fetch_folder(path := paths.get("Pooling", "1_Pooling"))
        config = folder.read_json(f"{path}/config.json")
        named = config.get("pooling_mode") or [
            mode for key, mode in _MODES.items() if config.get(f"pooling_mode_{key}")
        ]
        modes = (named,) if isinstance(named, str) else tuple(named)
        settings = folder.read_json("config_sentence_transformers.json")
        prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"), "")
        skips_prompt = prompt and config.get("include_prompt") is False
        if not modes or not set(modes) <= set(_MODES.values()) or skips_prompt:
            raise RequestError(
                f"{path}/config.json is missing, or names a pooling that Causeway lacks: "
                "restore it, or use sentence-transformers"
            )
        return cls(modes, "Normalize" in paths, prompt)
