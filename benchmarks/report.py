"""A benchmark's figures, as a Markdown table and as JSON."""

import json
import platform
from dataclasses import asdict, dataclass
from pathlib import Path

LIMIT = "the machine's limit"


@dataclass(frozen=True)
class Figure:
    work: str
    unit: str
    engine: str
    setting: str
    value: float  # the median of the rounds
    rounds: list[float]


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {k.strip(): v.strip() for k, _, v in (line.partition(":") for line in lines)}
    if "model name" not in fields:
        return platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(figures: list[Figure]) -> str:
    """A ratio is above 1 where the first engine, or a variant of it, beats every other."""
    engines = list(dict.fromkeys(figure.engine for figure in figures if figure.engine != LIMIT))
    limited = any(figure.engine == LIMIT for figure in figures)
    heads = [*engines, "against the best peer", *[f"of {LIMIT}"] * limited]
    lines = [["work", *heads], ["---"] + ["--:"] * len(heads)]
    for work, unit in dict.fromkeys((figure.work, figure.unit) for figure in figures):
        values = {f.engine: f.value for f in figures if (f.work, f.unit) == (work, unit)}
        limit = values.pop(LIMIT, None)
        ours = values.get(engines[0])
        own = [v for e, v in values.items() if e.partition(",")[0] == engines[0].partition(",")[0]]
        peers = list(values.values())[len(own) :]
        ratio = "; ".join(
            f"{value / max(peers) if unit.endswith('/s') else min(peers) / value:.2f}×"
            for value in (own if peers else ())
        )
        cells = [number(values[engine]) if engine in values else "" for engine in engines]
        lines.append(
            [
                f"{work}, {unit}",
                *cells,
                ratio,
                *[f"{ours / limit:.0%}" if ours and limit else ""] * limited,
            ]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def save(figures: list[Figure], path: Path, **facts: object) -> None:
    report = {"cpu": cpu_name(), **facts, "figures": list(map(asdict, figures))}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report, indent=1))


def publish(figures: list[Figure], path: Path, **facts: object) -> None:
    print(
        "\n" + "; ".join(f"{key}: {value}" for key, value in {"cpu": cpu_name(), **facts}.items())
    )
    print("\n" + table(figures))
    save(figures, path, **facts)
    print(f"\nEvery round and setting is in {path}")
