"""The results as a Markdown table."""

EARLIER, WHOLE_MODEL = ", the earlier release", "the whole model"
# What each command's time is set against: the first of these that its case has.
BASELINES = {
    "no parity": ["floor"],
    "convert": ["lean", "floor"],
    "no parity, cold": ["floor, cold"],
    "evaluate": [WHOLE_MODEL],
    "30 ms": ["no delay"],
    **dict.fromkeys(["python", "verify", "run", "dvc repro", "dvc repro, again"], ("convert",)),
}


def tables(results: list[dict]) -> str:
    lines = ["| case | GB | command | time | memory | ratio | of earlier |", "| --- " * 7 + "|"]
    for result in results:
        costs = result["costs"]
        for name, (seconds, megabytes) in costs.items():
            if name.endswith(EARLIER):
                continue
            before = costs.get(name + EARLIER)
            change = f"{seconds / before[0]:.2f}x" if before else ""
            bases = [base for base in BASELINES.get(name, ["PEFT's merge"]) if base in costs]
            ratio = f"{seconds / costs[bases[0]][0]:.2f}x of {bases[0]}" if bases else ""
            cells = [result["key"], f"{result['bytes'] / 1e9:.2f}", name, f"{seconds:.1f} s"]
            lines.append(f"| {' | '.join(cells)} | {megabytes:,.0f} MB | {ratio} | {change} |")
    return "\n".join(lines)
