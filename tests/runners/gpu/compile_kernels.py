"""Compiles every kernel that real models' steps launch, with no GPU, and prints a line for each."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from causeway.runners.gpu.operations import triton_operations
from testbed.launches import QWEN_7B, meta_network, tally_step
from testbed.shapes import SHAPES

TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
TYPES |= {torch.int32: "i32", torch.int64: "i64", torch.uint8: "u8"}
GEMMA = {"model_type": "gemma2", "num_hidden_layers": 1}  # heads of 256, a window and a soft cap
QWEN3 = {"model_type": "qwen3", "num_hidden_layers": 1, "num_key_value_heads": 8}
MODELS = [(QWEN_7B | {"num_hidden_layers": 1}, "int4"), (GEMMA, None), (QWEN3, "int8")]
MODELS += [({"model_type": "gpt2", "n_layer": 1}, None)]
MODELS += [(SHAPES["qwen3.5-2b"] | {"num_hidden_layers": 4}, None)]
MODELS += [(SHAPES["gemma-4-e2b"], None), (SHAPES["lfm2-1.2b"], None)]
MODELS += [(SHAPES["gpt-oss-20b"] | {"num_hidden_layers": 1}, "int4")]
MODELS += [(SHAPES["qwen3-30b-a3b"] | {"num_hidden_layers": 1}, None)]
STEPS = [[(900, 1)], [(900, 1)] * 20, [(0, 2048)]]
IS_OLD = triton.__version__ < "3.2"


def source_of(kernel, arguments, constants):
    """As the JIT would specialise it: None is a constant, and multiples of 16 are known to be."""
    signature, aligned = {}, []
    constants = {name: value for name, value in constants.items() if name in kernel.arg_names}
    for parameter, value in zip(kernel.params, arguments, strict=False):
        if value is None:
            constants[parameter.name] = None
        elif isinstance(value, float):
            signature[parameter.name] = "fp32"
        else:
            is_tensor = isinstance(value, torch.dtype)
            signature[parameter.name] = f"*{TYPES[value]}" if is_tensor else "i32"
            if not parameter.do_not_specialize and (is_tensor or value % 16 == 0):
                aligned.append(parameter.num)
    if IS_OLD:
        from triton.compiler import AttrsDescriptor

        index = kernel.arg_names.index
        by_index = ({index(k): v for k, v in named.items()} for named in (signature, constants))
        return ASTSource(kernel, *by_index, AttrsDescriptor(tuple(aligned), ()))
    signature = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
    return ASTSource(
        kernel, signature, constants, {(n,): [["tt.divisibility", 16]] for n in aligned}
    )


def spilled_bytes(ptx, capability):
    # Triton assembles with the newer of its two from the H100 on, if it has two.
    assemblers = sorted((Path(triton.__file__).parent / "backends/nvidia/bin").glob("ptxas*"))
    ptxas = assemblers[-1 if capability >= 90 else 0]
    target = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(ptx)
        file.flush()
        command = [ptxas, "-v", f"--gpu-name={target}", file.name, "-o", "/dev/null"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return int(re.search(r"(\d+) bytes spill stores", report)[1])


def main(capability):
    run, seen = triton_operations(fast_dot=capability >= 80), set()
    for config, quantize in MODELS:
        dtype = torch.bfloat16 if capability >= 80 else torch.float16
        network = meta_network(config, dtype, quantize)
        if network.program.has_experts and capability < 80:
            continue  # it loops over the experts that a step chose, with kernels of dense models
        for pieces in STEPS:
            for kernel, arguments, constants in tally_step(network, run, pieces, True).triton:
                source = source_of(kernel, arguments, constants)
                if source.hash() in seen:
                    continue
                seen.add(source.hash())
                options = {k: v for k, v in constants.items() if k.startswith("num_")}
                options["enable_fp_fusion"] = True
                compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
                found = {"kernel": kernel.__name__, "constants": constants}
                found |= {"spilled": spilled_bytes(compiled.asm["ptx"], capability)}
                found |= {"shared": compiled.metadata.shared, "mma": "mma" in compiled.asm["ptx"]}
                print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
