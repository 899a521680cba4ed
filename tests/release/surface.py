"""What a release offers, as JSON.

`python -m tests.release.surface FOLDER` records the installed release in a new folder of pins.
"""

import dataclasses
import inspect
import json
import os
import sys
from pathlib import Path

import httpx
import typer

import causeway
from benchmarks.engines import http_server
from causeway.cli.main import make_app
from tests.support import SMOLLM2, command, ids, tiny

CHAT = [{"role": "user", "content": "Repeat this twice: the ferry leaves at seven."}]
SEEDED = {
    "greedy": {"temperature": 0},
    "nucleus": {"temperature": 0.8, "top_p": 0.9, "top_k": 0, "n": 2},
    "filters": {"temperature": 1.2, "top_k": 20, "min_p": 0.05, "typical_p": 0.9},
    "penalties": {
        "temperature": 0.7,
        "repetition_penalty": 1.1,
        "presence_penalty": 0.3,
        "frequency_penalty": 0.2,
        "logit_bias": {"260": 2.5},
    },
    "bans": {"temperature": 0.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[260], [30, 198]]},
    "grammar": {"temperature": 1, "grammar": {"type": "regex", "value": "[a-z ]{40}"}},
}
BATCH = ("--seed", 3, "--temperature", 0.9, "--max-new-tokens", 6)
VOTE = {"samples": 3, "max_new_tokens": 8}


def signatures():
    """The parameters of each public function, class and method, and each result's fields."""
    from causeway.cluster.serve import application
    from causeway.compat.model import Model
    from causeway.compat.pipelines import TextGeneration
    from causeway.evaluation import CausewayLM

    named = {name: getattr(causeway, name) for name in causeway.__all__}
    named |= {kind.__name__: kind for kind in (application, Model, TextGeneration, CausewayLM)}
    found = {}
    for name, value in named.items():
        members = {"": value}
        if inspect.isclass(value):
            own = [vars(kind) for kind in value.__mro__ if kind.__module__.startswith("causeway")]
            keys = {key for kind in own for key in kind if key[0] != "_" or key == "__call__"}
            members |= {f".{key}": getattr(value, key) for key in sorted(keys)}
        if name in ("Model", "TextGeneration"):
            del members[""]  # users are handed these, and never build them
        for key, member in members.items():
            has_signature = inspect.isroutine(member) or dataclasses.is_dataclass(member)
            has_signature |= inspect.isclass(member) and inspect.isfunction(member.__init__)
            parameters = inspect.signature(member).parameters.values() if has_signature else ()
            found[name + key] = [str(p.replace(annotation=p.empty)) for p in parameters]
    return found


def flags():
    commands = typer.main.get_command(make_app()).commands
    return {
        name: sorted(flag for p in one.params for flag in (*p.opts, *p.secondary_opts))
        for name, one in commands.items()
    }


def served(model):
    """The routes, the keys that their bodies may have, and the metrics."""
    with http_server(sys.executable, "-m", "causeway", "serve", model) as (_, url):
        httpx.post(url, json={})  # some metrics appear with their first count
        httpx.post(url, json={"inputs": "Hi", "max_tokens": 2})
        paths = httpx.get(f"{url}/openapi.json").json()["paths"]
        lines = httpx.get(f"{url}/metrics").text.splitlines()
    routes = {}
    for path, methods in paths.items():
        for method, route in methods.items():
            body = route.get("requestBody", {}).get("content", {}).get("application/json", {})
            routes[f"{method.upper()} {path}"] = sorted(
                body.get("schema", {}).get("properties", [])
            )
    metrics = [line.removeprefix("# TYPE ") for line in lines if line.startswith("# TYPE")]
    return routes, sorted(metrics)


def seeded_replies(model, **options):
    llm = causeway.LLM(model, **options)
    shared = {"seed": 11, "max_new_tokens": 20, "min_new_tokens": 10}
    return {
        name: [ids(reply) for reply in llm.chat([CHAT], **shared, **parameters)]
        for name, parameters in SEEDED.items()
    }


def _record_files(folder, model):
    rows, output = folder / "rows.txt", folder / "replies.jsonl"
    rows.write_text("".join(f"Row {n} says\n" for n in range(6)))
    command("batch", model, "--input", rows, "--output", output, *BATCH, CAUSEWAY_ISA="portable")
    (folder / "finished.jsonl").write_bytes(output.read_bytes())
    # The same job again, killed in the middle of its fourth row.
    killed = (
        "import os, runpy, sys; from causeway.jobs.journal import Output; write = Output.write\n"
        "def dying(self, data, **counts):\n"
        "    if self.rows == 3: self.save(); self._file.write(data[:9]); os._exit(0)\n"
        "    write(self, data, **counts)\n"
        "Output.write = dying; runpy.run_module('causeway')"
    )
    arguments = ["batch", model, "--input", rows, "--output", output, *BATCH, "--overwrite"]
    os.spawnv(os.P_WAIT, sys.executable, [sys.executable, "-c", killed, *map(str, arguments)])

    problems = folder / "problems.csv"
    problems.write_text("problem,answer\n" + "".join(f"Case {n},{n % 3}\n" for n in range(90)))
    solver = tiny.scripted_model(folder / "solver", ["\\boxed{", "1}", "</s>"])
    vote = [f"--{name.replace('_', '-')}={value}" for name, value in VOTE.items()]
    command("calibrate", solver, "--input", problems, *vote)
    for leftover in (problems, *solver.glob("*.html"), *solver.glob("*.solutions.*")):
        leftover.unlink()
    return causeway.MathHandler(solver)({"inputs": "Case 1", **VOTE})["confidence"]


def record(folder):
    folder.mkdir()
    model = tiny.random_model(folder / "model", layers=1)
    routes, metrics = served(model)
    pins = {"signatures": signatures(), "flags": flags(), "routes": routes, "metrics": metrics}
    pins["replies"] = {}
    for isa, name in (("avx2", SMOLLM2), ("avx2", "tiny"), ("portable", "tiny")):
        os.environ["CAUSEWAY_ISA"] = isa
        for quantize in (None, "int8", "int4"):
            replies = seeded_replies(model if name == "tiny" else name, quantize=quantize)
            pins["replies"][f"{isa} {name} {quantize or 'stored'}"] = replies
    pins["confidence"] = _record_files(folder, model)
    sections = (f" {json.dumps(key)}: {_by_line(value)}" for key, value in pins.items())
    (folder / "pins.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


def _by_line(value):
    if not isinstance(value, dict):
        return json.dumps(value)
    lines = (f"  {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + "\n }"


if __name__ == "__main__":
    record(Path(sys.argv[1]))
