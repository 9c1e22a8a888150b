"""Ratios, the table and the chart."""

from pathlib import Path
from typing import Any

# The key, the paths of its numerator and denominator, and the target. A size is a ratio to "MiB".
RATIOS = [
    ("trace_resume_ratio", "trace/stock/resume_ms", "trace/torpor/resume_ms", ">= 9"),
    ("trace_pause_ratio", "trace/stock/pause_ms", "trace/torpor/pause_ms", ">= 20"),
    ("trace_cycle_ratio", "trace/stock/cycle_ms", "trace/torpor/cycle_ms", ">= 8"),
    ("trace_floor_ratio", "trace/stock/cycle_ms", "trace/unpaused/step_ms", ""),
    ("trace_cpu_ratio", "trace/stock/added_cpu_ms", "trace/torpor/added_cpu_ms", ""),
    ("cube_trace_ratio", "trace/cube/cycle_ms", "trace/torpor/cycle_ms", ">= 1.5"),
    ("trace_written_ratio", "trace/stock/written_bytes", "trace/torpor/written_bytes", ""),
    ("scaling_ratio", "scaling/50/cycles_per_s", "scaling/1/cycles_per_s", ">= 1.5"),
    ("packed_ratio", "packed/packed/resume_ms", "packed/unpacked/resume_ms", "<= 2"),
    ("early_resume_ratio", "early_resume/early/resume_ms", "early_resume/late/resume_ms", "<= 1.5"),
    ("forks_ratio", "forks/stock/all_answer_ms", "forks/torpor/all_answer_ms", ">= 20"),
    ("pause_ratio", "cycle/stock/pause_ms", "cycle/torpor/pause_ms", ">= 15"),
    ("resume_ratio", "cycle/stock/resume_ms", "cycle/torpor/resume_ms", ">= 20"),
    ("cycle_ratio", "cycle/stock/cycle_ms", "cycle/torpor/cycle_ms", ">= 10"),
    ("create_ratio", "cycle/stock/resume_ms", "cycle/torpor/create_ms", ">= 20"),
    ("read_all_ratio", "read_all/stock/cycle_ms", "read_all/torpor/cycle_ms", ">= 1.5"),
    ("cube_pause_ratio", "cycle/cube/pause_ms", "cycle/torpor/pause_ms", ">= 1.5"),
    ("cube_cycle_ratio", "cycle/cube/cycle_ms", "cycle/torpor/cycle_ms", ">= 1.3"),
    ("aging_ratio", "aging/late/cycle_ms", "aging/early/cycle_ms", "<= 1.2"),
    ("size_ratio", "large/8 GiB/cycle_ms", "large/2 GiB/cycle_ms", "<= 1.5"),
    ("network_ratio", "network/outbound/resume_ms", "network/none/resume_ms", "<= 1.2"),
    ("cold_ratio", "cold/stock/cycle_ms", "cold/torpor/cycle_ms", ""),
    ("concurrent_ratio", "concurrent/torpor/cycles_per_s", "concurrent/stock/cycles_per_s", ""),
    ("written_ratio", "cycle/stock/written_bytes", "cycle/torpor/written_bytes", ""),
    ("start_growth", "paused_fleet/10000/start_ms", "paused_fleet/1000/start_ms", "<= 10"),
    ("ls_growth", "paused_fleet/10000/ls_ms", "paused_fleet/1000/ls_ms", "<= 10"),
    ("gateway_speed_ratio", "gateway/torpor/mib_per_s", "gateway/direct/mib_per_s", ">= 0.5"),
    ("agents_ratio", "agents/cramped/run_s", "agents/roomy/run_s", "<= 1.3"),
    ("asleep_ratio", "agents/alone/asleep_s", "agents/alone/duration_s", ">= 0.8"),
    ("linux_snapshot_ratio", "linux/1 GiB/snapshot_ms", "linux/empty/snapshot_ms", "<= 1.5"),
    ("linux_fork_mib", "linux/1 GiB/fork_bytes", "MiB", "<= 8"),
]


def ratios(parts: dict[str, Any]) -> dict[str, float]:
    def find(path: str) -> Any:
        if path == "MiB":
            return 1 << 20
        part, flow, key = path.split("/")
        return parts.get(part, {}).get(flow, {}).get(key)

    return {
        key: round(find(top) / find(bottom), 2)
        for key, top, bottom, _ in RATIOS
        if find(top) is not None and find(bottom)
    }


def table(report: dict[str, Any]) -> str:
    lines = [f"{report['vmm']}, {report['snapshot_method']} snapshots, on {report['file_system']}", ""]
    for part, flows in report["parts"].items():
        for flow, figures in flows.items():
            if isinstance(figures, dict):
                lines.append(f"{part:<15}{flow:<9}" + "".join(cell(*figure) for figure in figures.items()))
    lines.append("")
    for key, _, _, target in RATIOS:
        if key in report:
            sign, _, limit = target.partition(" ")
            missed = target and (report[key] < float(limit) if sign == ">=" else report[key] > float(limit))
            lines.append(f"{key:<22}{report[key]:>7.2f}   {target:<8}{'MISSED' if missed else ''}".rstrip())
    return "\n".join(lines)


def cell(key: str, value: float | None) -> str:
    if value is None:
        return ""
    if key.endswith("_bytes"):
        return f"  {key.removesuffix('_bytes')} {value / (1 << 20):.1f} MiB"
    return f"  {key.removesuffix('_ms')} {value:7.1f}" + (" ms" if key.endswith("_ms") else "")


def chart(report: dict[str, Any], path: Path) -> None:
    """One stacked bar for each flow of each part that compares flows."""
    titles = {
        "trace": "a recorded episode's, on average",
        "cycle": "write 16 MiB",
        "read_all": "read 340 MiB, write 16",
        "cold": "write 16 MiB, cold cache",
    }
    phases = {"resume": "#0072b2", "step": "#999999", "pause": "#e69f00"}
    groups = {title: report["parts"][part] for part, title in titles.items() if part in report["parts"]}
    lengths = [
        sum(times[f"{phase}_ms"] for phase in phases) for flows in groups.values() for times in flows.values()
    ]
    scale, y = 560 / max(lengths, default=1), 22
    heading = f"One cycle on {report['file_system']}"
    shapes = [f'<text x="10" y="{y}" font-weight="bold">{heading}</text>']
    for at, (phase, colour) in enumerate(phases.items()):
        shapes.append(f'<rect x="{470 + at * 80}" y="11" width="12" height="12" fill="{colour}"/>')
        shapes.append(f'<text x="{486 + at * 80}" y="{y}">{phase}</text>')
    for title, flows in groups.items():
        y += 34
        shapes.append(f'<text x="10" y="{y}" font-style="italic">Step: {title}</text>')
        for flow, times in flows.items():
            x, y = 70.0, y + 22
            shapes.append(f'<text x="62" y="{y}" text-anchor="end">{flow}</text>')
            for phase, colour in phases.items():
                width = times[f"{phase}_ms"] * scale
                shapes.append(
                    f'<rect x="{x:.1f}" y="{y - 13}" width="{width:.1f}" height="17" fill="{colour}"/>'
                )
                x += width
            shapes.append(f'<text x="{x + 6:.1f}" y="{y}">{times["cycle_ms"]:.0f} ms</text>')
    size = f'width="720" height="{y + 18}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    path.write_text("\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"]))
