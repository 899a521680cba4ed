"""The arguments that every `from_pretrained` shares."""

import os
from typing import Any

from causeway.base.errors import LoadError
from causeway.base.options import read_options
from causeway.checkpoint.folder import Folder, Hub
from causeway.checkpoint.formats import safetensors

# These choose how transformers or PEFT go about their work, and not what comes of it.
_INERT = (
    *("low_cpu_mem_usage", "weights_only", "disable_mmap", "_fast_init"),
    *("attn_implementation", "_attn_implementation", "use_flash_attention_2"),
    *("experts_implementation", "fusion_config", "use_kernels", "kernel_config", "kernels_mode"),
    *("allow_all_kernels", "offload_folder", "offload_dir", "offload_index", "offload_state_dict"),
    *("offload_buffers", "resume_download", "mirror", "tqdm_class", "_from_auto", "_from_pipeline"),
    *("autocast_adapter_dtype", "ephemeral_gpu_offload", "torch_device"),
)
_SEVERAL_GPUS = "leave it out: device_map='auto' spreads a model over the GPUs"
_SAVE_AGAIN = "load it with transformers, and give the folder that `save_pretrained` then writes"
_INSTEAD = {
    **dict.fromkeys(["state_dict", "from_tf", "from_flax", "gguf_file"], _SAVE_AGAIN),
    **dict.fromkeys(["variant", "key_mapping", "ignore_mismatched_sizes"], _SAVE_AGAIN),
    **dict.fromkeys(["tp_plan", "tp_size", "device_mesh", "distributed_config"], _SEVERAL_GPUS),
    "proxies": "set the variable HTTPS_PROXY",
    "code_revision": "give revision, which is that of the code too",
    "output_loading_info": "leave it out: a missing tensor is an error, and a spare one a warning",
    "is_trainable": "train with PEFT itself",
}


def drop_inert(arguments: dict[str, Any]) -> None:
    """And refuse those that ask for what the engine cannot do."""
    for name in _INERT:
        arguments.pop(name, None)
    for name, instead in _INSTEAD.items():
        if arguments.pop(name, None):
            raise LoadError(f"the engine cannot take {name}: {instead}")


def require_safetensors(folder: Folder, stem: str) -> None:
    """Keep the promise of `use_safetensors=True`: that no pickle is read."""
    if safetensors.read(folder, stem) is None:
        raise LoadError(
            f"use_safetensors is set, and {folder.name} has no {stem}.safetensors: "
            "save it as safetensors, or leave that out"
        )


def find_folder(
    name: str | os.PathLike[str], arguments: dict[str, Any], hub: Hub | None = None
) -> Folder:
    """Takes out the arguments that say where its files are. `hub` stands in for absent ones."""
    hub = hub or Hub()
    given = [arguments.pop(key, None) for key in ("token", "use_auth_token")]
    token = next((one for one in given if isinstance(one, str)), hub.token)  # True: the stored one
    checked = read_options({"token": token, "revision": arguments.pop("revision", None)})
    hub = Hub(
        checked.token,
        arguments.pop("cache_dir", None) or hub.cache_dir,
        bool(arguments.pop("local_files_only", hub.local_files_only)),
        bool(arguments.pop("force_download", False)),
    )
    # As transformers has it, a folder is of any revision.
    revision = None if os.path.isdir(name or ".") else checked.revision
    return Folder.find(name, revision, hub, arguments.pop("subfolder", None) or "")
