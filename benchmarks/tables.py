"""The rows of each benchmark as Markdown tables. Averages are geometric means."""

from collections.abc import Callable, Iterable, Sequence
from math import floor, inf
from statistics import fmean, geometric_mean
from typing import Any

from tabulate import tabulate

from benchmarks.results import Row

_PATHOLOGICAL = 5  # A step that gains so much shows a cliff of lax's, and says little of other models.
_JOBS = {
    "masked_gradient": "Data gradient: two operands, mask, add, store, two sums",
    "per_example_moments": "Forward: bias, store, moments per example",
}
_FUSED = {
    "relu": "Bias, ReLU",
    "leaky_relu": "Bias, leaky ReLU",
    "gelu": "Bias, GELU",
    "silu": "Bias, SiLU",
    "statistics": "Statistics",
}


def table(headers: Sequence[str], cells: Iterable[Sequence[Any]]) -> str:
    return tabulate(list(cells), headers, tablefmt="github", floatfmt=".2f")


def grouped(rows: Sequence[Row], key: str) -> dict[str, list[Row]]:
    return {row[key]: [other for other in rows if other[key] == row[key]] for row in rows}


def ratio(
    rows: Sequence[Row], over: str, under: str = "us", mean: Callable[[list[float]], float] = geometric_mean
) -> float | None:
    """Over the rows that have both times."""
    ratios = [row[over] / row[under] for row in rows if row.get(over) and row.get(under)]
    return mean(ratios) if ratios else None


def plans(rows: Sequence[Row]) -> str:
    cells = (
        [
            *(row[key] for key in ("name", "pass", "kernels", "tile", "us")),
            row["flops"] / row["us"] / 1000000.0,
            ratio([row], "lax_us"),
            ratio([row], "us", "floor_us"),
            "" if row["right"] else "WRONG",
        ]
        for row in (each | plan for each in rows for plan in each.get("candidates", [{}]))
    )
    return table(("Layer", "Pass", "Kernels", "Tile", "us", "TFLOP/s", "Speed-up", "Times the floor", ""), cells)


def families(rows: Sequence[Row]) -> str:
    cells = (
        [
            name,
            len(own),
            ratio(own, "lax_us"),
            ratio(own, "lax_us", mean=min),
            ratio(own, "torch_us"),
            ratio(own, "torch_us", mean=min),
            ratio(own, "us", "floor_us"),
        ]
        for name, own in (grouped(rows, "family") | {"all": list(rows)}).items()
    )
    return table(("Layers", "Passes", "Over lax", "Worst pass", "Over PyTorch", "Worst pass", "Times the floor"), cells)


def losses(rows: Sequence[Row]) -> str:
    """The passes that are more than 2% slower than on lax or on PyTorch, the worst against lax first."""
    paired = sorted((row for row in rows if row["lax_us"]), key=lambda row: row["lax_us"] / row["us"])
    slower = [row for row in paired if row["us"] > min(row["lax_us"], row.get("torch_us") or inf) * 1.02]
    cells = ([row["name"], row["pass"], row["us"], ratio([row], "lax_us"), ratio([row], "torch_us")] for row in slower)
    return table(("Layer", "Pass", "jaxconv, us", "Over lax", "Over PyTorch"), cells)


def layers(rows: Sequence[Row]) -> str:
    def times(row: Row) -> str:
        return " / ".join(f"{row[key]:.0f}" if row.get(key) else "-" for key in ("us", "lax_us", "torch_us"))

    cells = ([name, *map(times, own)] for name, own in grouped(rows, "name").items())
    return table(("Layer", "Forward", "Backward-data", "Weight gradient"), cells)


def floors(rows: Sequence[Row]) -> str:
    cells = ([name, *(ratio([row], "us", "floor_us") for row in own)] for name, own in grouped(rows, "name").items())
    return table(("Times the floor", "Forward", "Backward-data", "Weight gradient"), cells)


def sets(rows: Sequence[Row]) -> str:
    cells = (
        [name, len(own), ratio(own, "lax_us"), ratio(own, "lax_us", mean=min), ratio(own, "us", "floor_us")]
        for name, own in grouped([row for row in rows if row["lax_us"]], "set").items()
    )
    return table(("Layers", "Passes", "Over lax", "Worst pass", "Times the floor"), cells)


def fp8(rows: Sequence[Row]) -> str:
    times = {(row["name"], row["pass"]): row["us"] for row in rows}
    gains = [times[f"{row['name']}_bf16", row["pass"]] / row["us"] for row in grouped(rows, "family")["fp8"]]
    return f"fp8 is {min(gains):.2f} to {max(gains):.2f} times as fast."


def picks(rows: Sequence[Row]) -> str:
    """How the planner's pick compares with the fastest candidate."""
    rows = [row | {"best_us": min(plan["us"] for plan in row.get("candidates", [row]))} for row in rows]
    cells = (
        [
            name,
            len(own),
            ratio(own, "us", "best_us"),
            ratio(own, "us", "best_us", max),
            ratio(own, "torch_us"),
            ratio(own, "torch_us", mean=min),
        ]
        for name, own in (grouped(rows, "family") | {"all": rows}).items()
    )
    return table(("Layers", "Passes", "Pick over best candidate", "Worst pass", "Over PyTorch", "Worst pass"), cells)


def fusion(rows: Sequence[Row]) -> str:
    def added(own: Sequence[Row], key: str) -> str:
        return f"{geometric_mean(row[key] / row['plain'] for row in own) - 1:.1%}"

    cells = (
        [
            title,
            *(added(own, key) for own in (*grouped(rows, "family").values(), rows)),
            ratio(rows, f"lax_{key}", key),
            ratio(rows, f"lax_{key}", key, min),
        ]
        for key, title in _FUSED.items()
    )
    return table(
        ("Epilogue", *(f"Added, {name}" for name in (*grouped(rows, "family"), "all")), "Over lax", "Worst layer"),
        cells,
    )


def fusion_by_layer(rows: Sequence[Row]) -> str:
    cells = (
        [row["name"], f"{row['plain']:.0f}", *(f"{row[key]:.0f} / {row.get(f'lax_{key}', 0):.0f}" for key in _FUSED)]
        for row in rows
    )
    return table(("Layer", "Plain", *_FUSED.values()), cells)


def jobs(rows: Sequence[Row]) -> str:
    cells = (
        [_JOBS[name], len(own), ratio(own, "us", "floor_us"), ratio(own, "us", "floor_us", max)]
        for name, own in grouped(rows, "job").items()
    )
    return table(("Job", "Layers", "Times the floor", "Worst layer"), cells)


def jobs_by_layer(rows: Sequence[Row]) -> str:
    cells = (
        [row["name"], row["kernels"], f"{row['us']:.0f}", f"{row['floor_us']:.0f}", row["us"] / row["floor_us"]]
        for row in rows
    )
    return table(("Layer", "Family", "Microseconds", "Floor", "Times the floor"), cells)


def steps(rows: Sequence[Row]) -> str:
    cells = (
        [
            *(row["model"], row.get("lax_ms"), row.get("torch_ms"), row["ms"], ratio([row], "lax_ms", "ms")),
            row.get("kernels_ms"),
            " / ".join(f"{row[key] / 1e9:.1f}" for key in ("peak_bytes", "lax_peak_bytes") if key in row),
        ]
        for row in rows
    )
    headers = ("Step", "lax, ms", "torch.compile, ms", "jaxconv, ms", "Over lax", "In our kernels, ms")
    return table((*headers, "Peak GB: ours / lax's"), cells)


def first_calls(rows: Sequence[Row]) -> str:
    cells = ([row["model"], row["lax_first_call_s"], row["first_call_s"]] for row in rows if "lax_first_call_s" in row)
    return tabulate(list(cells), ("First call", "lax, s", "jaxconv, s"), tablefmt="github", floatfmt=".1f")


def mean_of_steps(rows: Sequence[Row]) -> str:
    gains = [row["lax_ms"] / row["ms"] for row in rows if "lax_ms" in row]
    usual = [gain for gain in gains if gain < _PATHOLOGICAL]
    return (
        f"The {len(gains)} steps are {geometric_mean(gains):.1f} times as fast as on lax in the geometric mean, and "
        f"each at least {floor(100 * min(gains)) / 100} times.\n"
        f"Without the {len(gains) - len(usual)} on which lax is pathologically slow, "
        f"the mean is {geometric_mean(usual):.1f}."
    )


def held(rows: Sequence[Row]) -> str:
    """The steps on which lax is not pathological, from the least gain on."""
    usual = [row for row in rows if row["ms"] * _PATHOLOGICAL > row.get("lax_ms", inf)]
    keys = {"sm_80_ms": "Held to sm_80", "sm_89_ms": "Held to sm_89", "ms": "Not held"}
    cells = [[row["model"], *(ratio([row], "lax_ms", key) for key in keys)] for row in usual]
    means = ["**Geometric mean**", *(ratio(usual, "lax_ms", key) for key in keys)]
    return table(("Speed-up over lax", *keys.values()), [*sorted(cells, key=lambda each: each[1] or 0), means])


def mean_of_passes(relation: str, rows: Sequence[Row]) -> str:
    sides = {"lax": ratio(rows, "lax_us"), "PyTorch": ratio(rows, "torch_us")}
    gains = " and ".join(f"{gain:.1f} times as fast as {name}" for name, gain in sides.items() if gain)
    return (
        f"The {len(rows)} single passes that the planner's costs {relation} are {gains},\n"
        f"and take {ratio(rows, 'us', 'floor_us'):.1f} times the hardware floor."
    )


def waiting(rows: Sequence[Row]) -> str:
    titles = {"ms": "In a row", "waiting_ms": "Waiting for each result", "fresh_ms": "Waiting, with new input buffers"}
    cells = (
        [title, *(ratio(rows, f"lax_{key}", key, each) for each in (geometric_mean, min))]
        for key, title in titles.items()
    )
    return table(("Calls", "Over lax", "Worst step"), cells)


def over_torch(rows: Sequence[Row]) -> str:
    gains = [row["torch_ms"] / row["ms"] for row in rows if row.get("torch_ms")]
    return (
        f"The {len(gains)} steps that have a port to PyTorch are {geometric_mean(gains):.1f} times as fast as under "
        f"`torch.compile`, and each at least {floor(10 * min(gains)) / 10} times."
    )


def missing(rows: Sequence[Row]) -> str:
    cells = (
        [row["name"], row["pass"], row["clean_us"], row["us"], row.get("lax_us"), ratio([row], "lax_us")]
        for row in rows
    )
    return table(("Layer", "Pass", "No NaN, us", "1% NaN, us", "lax with 1% NaN, us", "Over lax"), cells)


def peers(rows: Sequence[Row]) -> str:
    settings = {(row["gpu"], row["jax"]) for row in rows}
    versions = " and ".join(sorted({row["torch"] for row in rows if row["torch"]}))
    where = " or ".join(f"an {gpu} with JAX {jax}" for gpu, jax in sorted(settings))
    return f"The times of lax and of PyTorch {versions} were taken in other runs, on {where}."


def rates(target: str, rows: Sequence[Row]) -> str:
    """An arithmetic mean."""
    teraflops = [row["flops"] / row["us"] / 1e6 for row in rows]
    mean, least, most = (f"{each(teraflops):.0f}" for each in (fmean, min, max))
    return f"Held to {target}, {len(rows)} passes reach {mean} TFLOP/s in the mean, from {least} to {most}."


def setting(rows: Sequence[Row]) -> str:
    return "All figures are from an {gpu}, with JAX {jax} and NVRTC {nvrtc}.".format(**rows[0])
