"""Every job beside its fastest peer and its limit: the first table of docs/benchmarks.md.

It prints that table, and with `chart` draws docs/speed.svg from the same figures.
"""

import json
from functools import partial
from html import escape

from benchmarks import embedding, factorization, sampling, table
from benchmarks.harness import ROOT, WORKLOADS, main

# Each gives the medians of our side, the peer and the limit, in that order.
JOBS = {
    "Sampling as DGL does": ("edges", partial(sampling.beside_peer, "all")),
    "Sampling as PyG does": ("edges", partial(sampling.beside_peer, "new")),
    "DeepWalk, BlogCatalog": ("tokens", embedding.deepwalk_blogcatalog),
    "DeepWalk, 1M nodes": ("tokens", embedding.deepwalk_million),
    "Factorisation, rank 128": ("updates", factorization.updates),
    "Table, dim 16": ("keys", partial(table.beside_fbgemm, 16)),
    "Table, dim 64": ("keys", partial(table.beside_fbgemm, 64)),
}
RATIOS = WORKLOADS / "headline.json"


def jobs(rounds):
    lines, ratios = [], []
    for job, (unit, benchmark) in JOBS.items():
        (_, ours), (name, peer), (_, limit) = list(benchmark(rounds).items())[:3]
        ratios.append((job, name, ours["rate"] / peer["rate"]))
        lines.append(
            f"| {job} | {ours['rate'] / 1e6:.3g}M {unit}/s | {name} {peer['rate'] / 1e6:.3g}M "
            f"| {ratios[-1][2]:.1f}x | {ours['rate'] / limit['rate']:.0%} "
            f"| {ours['peak_bytes'] / 1e6:,.0f} / {peer['peak_bytes'] / 1e6:,.0f} MB |"
        )
    RATIOS.write_text(json.dumps(ratios))
    print("", *lines, sep="\n")


def chart(rounds):
    """A bar for each job's ratio in the last run of `jobs`, with the peer's own length in grey."""
    ratios, left, row = json.loads(RATIOS.read_text()), 190, 30
    unit, height = 390 / max(ratio for *_, ratio in ratios), 50 + row * len(ratios)
    shapes = []
    for number, (job, peer, ratio) in enumerate(ratios):
        top, end = 42 + row * number, left + unit * ratio
        shapes += [
            f'<text x="{left - 10}" y="{top + 15}" text-anchor="end">{escape(job)}</text>',
            f'<rect x="{left}" y="{top}" width="{unit * ratio:.0f}" height="15" fill="#2563eb"/>',
            f'<rect x="{left}" y="{top + 16}" width="{unit:.0f}" height="6" fill="#9ca3af"/>',
            f'<text x="{end + 8:.0f}" y="{top + 13}">{ratio:.1f}x {escape(peer)}</text>',
        ]
    title = "Speed of graphmill (blue) and its fastest peer (grey), on the same cores"
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" '
        f'viewBox="0 0 700 {height}" font-family="sans-serif" font-size="13" fill="#1f2937">',
        f"<title>{title}</title>",
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        f'<text x="350" y="25" text-anchor="middle" font-weight="bold">{title}</text>',
        *shapes,
        "</svg>\n",
    ]
    (ROOT / "docs" / "speed.svg").write_text("\n".join(lines))


if __name__ == "__main__":
    main(jobs, chart)
