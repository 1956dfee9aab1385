"""Markdown tables from result rows: {"section", "case", "contender", "values" or "error"}."""

from statistics import median

CEILING = "environment alone"
PART_NAMES = {
    "collect": "Collect, {} observations (per step)",
    "update": "Update, {}",
    "estimate": "{}, {} trajectories × {} steps",
    "write": "Replay: write {}",
    "sample": "Replay: sample 256 of {}",
    "prioritized": "Replay: sample 256 of {} by priority, and update them",
}


def render(rows):
    """The latest row of each case and contender counts."""
    latest = {(row["section"], row["case"], row["contender"]): row for row in rows}
    sections, notes = {}, []
    for (section, case, name), row in latest.items():
        if "error" in row:
            notes.append(f"- {name} failed on {case}: {row['error']}")
        elif row["values"]:
            sections.setdefault(section, {}).setdefault(case, {})[name] = row["values"]
    makers = {
        "workloads": workloads,
        **dict.fromkeys(["start-up", "first-step", "memory"], whole_processes),
        "target": target,
        "parts": parts,
        "commits": commits,
    }
    tables = [make(sections[section]) for section, make in makers.items() if section in sections]
    return "\n\n".join([*tables, "\n".join(notes)]).strip()


def workloads(cases):
    rates = {case.split()[-1]: medians(results) for case, results in cases.items()}
    names = dict.fromkeys(name for results in rates.values() for name in results)
    spread = max((max(v) - min(v)) / median(v) for results in cases.values() for v in results.values())

    def ratios(ours, others):
        best = [max((r[name] for name in others if name in r), default=0) for r in rates.values()]
        return [
            f"{r[ours] / b:.2f}" if b and ours in r else "" for r, b in zip(rates.values(), best, strict=True)
        ]

    ours = [name for name in names if name.startswith("trimtab")]
    others = [name for name in names if name not in (*ours, "SB3", CEILING)]
    speeds = [[name, *(number(r.get(name)) for r in rates.values())] for name in names]
    against = [[f"{name} / SB3", *ratios(name, ["SB3"])] for name in ours] + [
        ["trimtab / fastest other peer", *ratios("trimtab", others)],
        [f"trimtab / {CEILING}", *ratios("trimtab", [CEILING])],
    ]
    return "\n\n".join(
        [
            table(["Steps per second", *rates], speeds),
            f"The widest range among the repeats of one cell is {spread:.0%} of its median.",
            table(["Ratio", *rates], against),
        ]
    )


def whole_processes(cases):
    rows = []
    for case, runs in cases.items():
        results = {name: columns(values) for name, values in runs.items()}
        peer = next((result for name, result in results.items() if not name.startswith("trimtab")), None)
        for name, (seconds, peak, _) in results.items():
            shares = [peer and f"{seconds / peer[0]:.2f}", peer and f"{peak / peer[1]:.2f}"]
            label = name if case == "steps" else f"{case}: {name}"
            rows.append([label, f"{seconds:.1f}", shares[0], f"{peak:.0f}", shares[1]])
    return table(["Whole process", "Seconds", "Share of the peer's", "Peak MB", "Share of the peer's"], rows)


def target(cases):
    rows = [
        [
            name,
            f"{columns(runs)[0]:.1f}",
            ", ".join(f"{seconds:.1f} s ({steps:,})" for seconds, _, steps in runs),
        ]
        for name, runs in cases["target"].items()
    ]
    return table(["To the target return", "Median seconds", "By seed (steps)"], rows)


def parts(cases):
    rows = []
    for case, results in cases.items():
        kind, *arguments = case.split()
        rates = medians(results)
        ours, eager = rates.pop("trimtab", None), rates.pop("trimtab, off", None)
        peer = max(rates, key=rates.get, default=None)
        times = [number(rate and 1e6 / rate) for rate in (ours, eager, rates.get(peer))]
        rows.append(
            [PART_NAMES[kind].format(*arguments), *times, peer, ours and peer and f"{ours / rates[peer]:.1f}"]
        )
    return table(["Microseconds", "trimtab", "trimtab, off", "Peer", "Which", "Speed-up"], rows)


def commits(cases):
    rows = []
    for case, results in cases.items():
        if len(results) == 2:
            (old_name, old), (new_name, new) = results.items()
            overlap = min(new) <= max(old) and min(old) <= max(new)
            change = f"{median(new) / median(old) - 1:+.0%}" + " (ranges overlap)" * overlap
            rows.append([case, number(median(old)), number(median(new)), change])
    return table(["Per second", old_name, new_name, "Change"], rows) if rows else ""


def medians(results):
    return {name: median(values) for name, values in results.items()}


def columns(runs):
    return [median(column) for column in zip(*runs, strict=True)]


def number(value):
    """Three significant digits."""
    return "" if value is None else f"{float(f'{value:.3g}'):,.10g}"


def table(header, rows):
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join("| " + " | ".join(cell or "" for cell in line) + " |" for line in lines)
