"""The table on several ranks: memory and traffic per rank, and speed.

python -m benchmarks.scaling_table
"""

import time

import numpy as np

from benchmarks.harness import main, peak_memory, verify
from benchmarks.ranks import on_ranks
from benchmarks.table import keys_of
from benchmarks.workloads import BATCH, ROWS, gradients_of, zipf_batches

DIM = 16


def on_rank(group):
    import graphmill as gm

    mine = zipf_batches()[group.rank :: group.size][:20]
    batches, gradients = list(keys_of(mine)), gradients_of(DIM)
    distinct = np.mean([len(np.unique(batch)) for batch in batches])
    warm = gm.EmbeddingTable(DIM, threads=1, group=group)
    warm.push(batches[0], warm.pull(batches[0]))
    idle, table = peak_memory(), gm.EmbeddingTable(DIM, threads=1, group=group)
    for start in range(0, ROWS, BATCH * group.size):
        keys = keys_of(
            np.arange(start, min(start + BATCH * group.size, ROWS))[group.rank :: group.size]
        )
        table.push(keys, table.pull(keys))
    verify(len(table) == ROWS, "every key has one row")
    traffic, started = group.bytes_sent, time.perf_counter()
    for keys in batches:
        table.pull(keys)
        table.push(keys, gradients)
    return {
        "rate": len(batches) * BATCH / (time.perf_counter() - started),
        "bytes": peak_memory() - idle,
        "sent": (group.bytes_sent - traffic) / len(batches) / distinct,
    }


def shards(rounds: int) -> None:
    zipf_batches()
    print(f"\n{ROWS:,} rows of {DIM} with Adagrad; batches of {BATCH:,} Zipf keys on each rank")
    whole = None
    for count in (1, 2, 4):
        ranks = on_ranks(count, on_rank)
        largest, whole = (each := max(rank["bytes"] for rank in ranks)), whole or each
        print(
            f"  {count} ranks: {sum(rank['rate'] for rank in ranks) / 1e6:.1f}M keys/s, "
            f"{largest / 1e6:,.0f} MB a rank ({largest * count / whole:.2f}/N of one rank's), "
            f"{ranks[0]['sent']:.0f} bytes sent per distinct key",
            flush=True,
        )


if __name__ == "__main__":
    main(shards)
