"""The names of transformers and PEFT, with the engine behind the model classes that it serves."""

import importlib
import importlib.util
from typing import Any

from causeway.base.errors import install_hint

_GENERATORS = ("AutoModelForImageTextToText", "AutoModelForVision2Seq", "AutoModelForMultimodalLM")


def handed_on(name: str) -> Any:
    absent = AttributeError(f"module 'causeway' has no attribute {name!r}")
    if name.startswith("_") or importlib.util.find_spec(f"causeway.{name}"):
        raise absent  # Python asks before it imports one of our own modules
    if not importlib.util.find_spec("transformers"):
        if name[0].isupper():
            raise ImportError(f"{name} would be transformers' own: {install_hint('torch')}")
        raise absent
    transformers = importlib.import_module("transformers")
    if name == "AutoModelForVision2Seq" and not hasattr(transformers, name):
        name = "AutoModelForImageTextToText"  # its name since transformers 5
    if hasattr(transformers, name):
        theirs = getattr(transformers, name)
        return _served(theirs) if _is_served(name) else theirs
    if importlib.util.find_spec("peft") and hasattr(peft := importlib.import_module("peft"), name):
        theirs = getattr(peft, name)
        return _served(theirs) if name == "AutoPeftModelForSequenceClassification" else theirs
    raise absent


def _is_served(name: str) -> bool:
    from transformers.models.auto import modeling_auto as auto

    listed = (
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    is_generator = name in _GENERATORS or any(name in names.values() for names in listed)
    return is_generator or name.endswith("ForSequenceClassification")


def _served(theirs: Any) -> type:
    """Subclass a model class so that `from_pretrained` loads into the engine."""

    def from_pretrained(
        cls: type, pretrained_model_name_or_path: Any, *given: Any, **arguments: Any
    ) -> Any:
        if cls is not ours or given:  # a handler's own subclass has layers of its own
            load = theirs.from_pretrained.__func__
            return load(cls, pretrained_model_name_or_path, *given, **arguments)
        from causeway.compat.loading import load_or_hand_over

        return load_or_hand_over(theirs, pretrained_model_name_or_path, arguments)

    members = {"from_pretrained": classmethod(from_pretrained), "__module__": theirs.__module__}
    ours = type(theirs)(theirs.__name__, (theirs,), members)
    return ours  # type: ignore[no-any-return]
