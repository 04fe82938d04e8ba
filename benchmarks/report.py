"""Writes the tables of the README and the docs, and the chart, from benchmarks/results.json."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import results, tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / name for name in ("README.md", "docs/performance.md", "docs/layers.md", "docs/gpus.md")]

# A page names a table between two comments. Each comes from one section of the results.
_TABLES: dict[str, tuple[str, Callable[[Sequence[results.Row]], str]]] = {
    "setting": ("setting", tables.setting),
    "peers": ("peers", tables.peers),
    "missing": ("missing", tables.missing),
    "steps": ("steps", tables.steps),
    "first_calls": ("steps", tables.first_calls),
    "over_torch": ("steps", tables.over_torch),
    "mean_of_steps": ("steps", tables.mean_of_steps),
    "mean_of_layers": ("layers", partial(tables.mean_of_passes, "were fitted to")),
    "mean_of_unseen": ("unseen", partial(tables.mean_of_passes, "never saw")),
    "waiting": ("steps", tables.waiting),
    "families": ("layers", tables.families),
    "losses": ("sets", tables.losses),
    "sets": ("sets", tables.sets),
    "layers": ("layers", tables.layers),
    "slow_kinds": ("slow_kinds", tables.floors),
    "fp8": ("fp8", tables.fp8),
    "picks": ("held_out", tables.picks),
    "fusion": ("fusion", tables.fusion),
    "fusion_by_layer": ("fusion", tables.fusion_by_layer),
    "jobs": ("jobs", tables.jobs),
    "jobs_by_layer": ("jobs", tables.jobs_by_layer),
    "held": ("steps", tables.held),
    "sm_80": ("sm_80", partial(tables.rates, "sm_80")),
    "sm_89": ("sm_89", partial(tables.rates, "sm_89")),
}
# The sections whose rows together are "sets", with the file of each.
_SETS = {"layers": "workloads", **{name: name for name in ("unseen", "cliffs", "sweep", "close")}}
_BLOCK = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str, sections: dict[str, Any]) -> str:
    sections = sections | {
        "sets": [row | {"set": f"`{file}.csv`"} for name, file in _SETS.items() for row in sections[name]]
    }

    def block(match: re.Match[str]) -> str:
        section, table = _TABLES[match[2]]
        return f"{match[1]}{table(sections[section])}\n{match[3]}"

    return _BLOCK.sub(block, page)


def chart(sections: dict[str, Any]) -> Figure:
    layers, steps = (
        sections["layers"],
        {row["model"]: row["lax_ms"] / row["ms"] for row in sections["steps"] if "lax_ms" in row},
    )
    families = {name: tables.ratio(own, "lax_us") or 0 for name, own in tables.grouped(layers, "family").items()}
    ranked = dict(sorted(families.items(), key=lambda item: -item[1])) | {
        f"all {len(layers)} passes": tables.ratio(layers, "lax_us") or 0
    }

    figure = Figure(figsize=(9.5, 0.9 + 0.17 * max(len(steps), 16)), layout="constrained")
    left, right = figure.subplots(1, 2)
    _bars(left, "Whole steps, unmodified", dict(sorted(steps.items(), key=lambda item: -item[1])))
    _bars(right, "Single passes, by kind of layer", ranked)
    figure.supxlabel(f"Speed-up over lax on an {sections['setting'][0]['gpu']} (log scale)", fontsize=10)
    return figure


def _bars(axes: Axes, title: str, speed_ups: dict[str, float]) -> None:
    bars = axes.barh(list(speed_ups), [value - 1 for value in speed_ups.values()], 0.65, left=1, color="#2a6fb0")
    axes.bar_label(bars, [f"{value:.2f}" if value < 10 else f"{value:.0f}" for value in speed_ups.values()], padding=3)
    axes.set(xscale="log", xlim=(1, 2 * max(speed_ups.values())))
    axes.set_title(title, loc="left", fontsize=11)
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50) if tick < axes.get_xlim()[1]]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    sections = results.read(results.PUBLISHED)
    for page in PAGES:
        page.write_text(filled(page.read_text(), sections))
    chart(sections).savefig(ROOT / "docs/speed.png", dpi=130, metadata={"Software": None})


if __name__ == "__main__":
    main()
