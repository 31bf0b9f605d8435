"""The results as Markdown tables and a plot."""

from pathlib import Path

PEFT, WHOLE_MODEL = "PEFT's merge", "the whole model"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n" if rows else ""


def _ratio(costs: dict, name: str, base: str) -> str:
    return f"{costs[name][0] / costs[base][0]:.2f}x" if name in costs and base in costs else ""


def _cost(costs: dict, name: str, memory: bool = False) -> str:
    if name not in costs:
        return ""
    return f"{costs[name][1]:,.0f} MB" if memory else f"{costs[name][0]:.1f} s"


def tables(results: list[dict]) -> str:
    copying, proving, interfaces, merging, scoring = [], [], [], [], []
    for result in results:
        key, costs = result["key"], result["costs"]
        if WHOLE_MODEL in costs:
            both = [_cost(costs, n, memory) for memory in (False, True) for n in costs]
            scoring.append([key, *both, _ratio(costs, "evaluate", WHOLE_MODEL)])
            continue
        if PEFT in costs:
            for name in costs:
                measured = _cost(costs, name), _ratio(costs, PEFT, name), _cost(costs, name, True)
                merging.append([key, name, *measured])
            continue
        copying.append(
            [key, f"{result['bytes'] / 1e9:.2f}"]
            + [_cost(costs, name) for name in ("floor", "lean", "no parity")]
            + [_ratio(costs, "no parity", "floor"), _ratio(costs, "lean", "no parity")]
            + [_cost(costs, name, memory=True) for name in ("no parity", "lean")]
            + [_ratio(costs, "inspect", "numpy")]
        )
        if "convert" in costs:
            proving.append(
                [
                    key,
                    _cost(costs, "convert"),
                    _ratio(costs, "convert", "lean"),
                    _cost(costs, "convert", True),
                ]
            )
        if "run" in costs:
            allowed = 1.2 * costs["convert"][0] + costs["bare start"][0]
            costs = costs | {"1.2 convert + bare start": [allowed, 0]}
            for name, base in [
                ("help", "numpy"),
                ("no parity, cold", "floor, cold"),
                ("python", "convert"),
                ("verify", "convert"),
                ("run", "1.2 convert + bare start"),
                ("dvc repro", "convert"),
                ("dvc repro, again", "convert"),
            ]:
                interfaces.append(
                    [key, name, _cost(costs, name), f"{_ratio(costs, name, base)} of {base}"]
                )
    columns = [
        "case",
        "GB",
        "floor",
        "lean",
        "unshard",
        "of floor",
        "faster than lean",
        "memory",
        "lean's memory",
        "inspect, of numpy",
    ]
    return "\n".join(
        [
            _table(columns, copying),
            _table(["case", "convert", "of lean", "memory"], proving),
            _table(["case", "interface", "time", "ratio"], interfaces),
            _table(["case", "command", "time", "faster than PEFT", "memory"], merging),
            _table(["case", WHOLE_MODEL, "evaluate", "its memory", "ours", "of its time"], scoring),
        ]
    )


def plot(results: list[dict], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    chosen = [r for r in results if r["key"].endswith("/nemo-torch-dist")] or results
    for axes, (index, label) in zip(
        figure.subplots(1, 2), enumerate(["seconds", "peak memory, MB"]), strict=True
    ):
        for name, title in [
            ("lean", "load everything"),
            ("no parity", "unshard --no-parity"),
            ("floor", "synced copy"),
        ]:
            points = sorted(
                (r["bytes"] / 1e9, r["costs"][name][index]) for r in chosen if name in r["costs"]
            )
            if points:
                axes.loglog(*zip(*points, strict=True), "o-", label=title)
        axes.set(xlabel="checkpoint size, GB", ylabel=label)
        axes.grid(alpha=0.3)
    axes.axhline(512, linestyle="--", color="grey", label="512 MB")
    axes.legend()
    figure.savefig(file, dpi=100)
