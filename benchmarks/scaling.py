"""Two one-thread processes against one, on the same updates of translation's laptop model.

Two unrelated runs side by side show the most that the machine can give.

With --estimate, it instead counts the operations and the bytes sent in one update of
Transformer big, and from those estimates the time of an update on 8 to 64 GPUs.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import Any

import harness

# The paper's update, and an A100 cluster. These four are assumed, and not measured.
UPDATE_TOKENS = 8 * 10240
FLOPS_PER_SECOND = 0.4 * 312e12
BYTES_PER_SECOND_IN_NODE = 200e9
BYTES_PER_SECOND_ACROSS_NODES = 25e9
GPUS_PER_NODE = 8
SENTENCES, SENTENCE_TOKENS = 2, 30


def count_update(rank: int, ports: list[int]) -> dict[str, dict[str, float]]:
    """For each engine: parameters, operations for a target token, and bytes round the ring.

    They are counted at full width with one and with two layers, and every further layer is alike.
    """
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves
    from torch.utils.flop_counter import FlopCounterMode

    import rcp
    from rcp_torch.engine import Ddp, Fsdp
    from rcp_torch.ops import Ops
    from rcp_torch.packing import Packing
    from rcp_translation.batch import Batch
    from rcp_translation.components import Transformer
    from rcp_translation.loss import LabelSmoothed
    from rcp_translation.model import EncoderDecoder

    sent: Counter[str] = Counter()

    class Collectives(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if op.namespace == "c10d":
                whole = max(t.nbytes for t in tree_leaves(args) if isinstance(t, torch.Tensor))
                # An all-reduce is a reduce-scatter and an all-gather, so its bytes go round twice.
                sent["bytes"] += whole * (2 if "allreduce" in op.__name__ else 1)
            return op(*args, **kwargs or {})

    tables = rcp.read_recipe("wmt_big").settings
    sizes = {key: value for key, value in tables["model"].items() if key != "use"}
    ids = torch.randint(4, 1000, (SENTENCES * SENTENCE_TOKENS,))
    packing = Packing.of([SENTENCE_TOKENS] * SENTENCES)

    def count(engine: rcp.Engine, layers: int) -> dict[str, float]:
        settings = Transformer(**sizes | {"encoder_layers": layers, "decoder_layers": layers})
        model = EncoderDecoder(settings, tables["data"]["vocab_size"], Ops())
        parameters = engine.adopt(model, LabelSmoothed().loss)
        engine.start_training(lambda named: torch.optim.SGD(named.values(), 0.0), 0.0, 0.0)
        sent.clear()
        with Collectives(), FlopCounterMode(display=False) as operations:
            engine.update([Batch(ids, packing, ids, ids, packing)], 1.0, 1.0)
        return {"parameters": parameters, "flops": operations.get_total_flops() / len(ids), **sent}

    counts, further = {}, sizes["encoder_layers"] - 1
    for port, (name, component) in zip(ports, {"ddp": Ddp, "fsdp": Fsdp}.items(), strict=True):
        os.environ["MASTER_PORT"] = str(port)
        engine = component(device="cpu").build_engine("fp32")
        one, two = count(engine, 1), count(engine, 2)
        counts[name] = {key: one[key] + further * (two[key] - one[key]) for key in one}
        engine.close()
    return counts


def estimate() -> None:
    import rcp

    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        counts, _ = pool.map(
            count_update, (0, 1), [[rcp.Nodes().endpoint()[1] for _ in range(2)]] * 2
        )
    for name, count in counts.items():
        print(
            f"measured, {name}: {count['parameters']:,} parameters,"
            f" {count['flops'] / 1e9:.2f} GFLOP a target token,"
            f" {count['bytes'] / 1e9:.2f} GB round the ring in an update"
        )
    print("estimated ms an update, if sending overlaps with all computing - with none")
    print(f"{'GPUs':>5}{'computing':>11}" + "".join(f"{name:>12}" for name in counts))
    for gpus in (1, 8, 16, 32, 64):
        speed = BYTES_PER_SECOND_IN_NODE if gpus <= GPUS_PER_NODE else BYTES_PER_SECOND_ACROSS_NODES
        computing = 1e3 * counts["ddp"]["flops"] * UPDATE_TOKENS / gpus / FLOPS_PER_SECOND
        sending = [1e3 * count["bytes"] * (gpus - 1) / gpus / speed for count in counts.values()]
        spans = [f"{max(computing, ms):.0f} - {computing + ms:.0f}" for ms in sending]
        print(f"{gpus:>5}{computing:>11.0f}" + "".join(f"{span:>12}" for span in spans))


def side_by_side(run: Callable[[], harness.Measurement]) -> harness.Measurement:
    with ThreadPoolExecutor(2) as pool:
        both = [started.result() for started in [pool.submit(run), pool.submit(run)]]
    return harness.Measurement(sum(m.tokens_per_second for m in both), both[0].peak_bytes)


def main() -> int:
    parser = harness.options(__doc__, steps=12)
    parser.add_argument("--data", help="a corpus, such as path/to/multi30k/train")
    parser.add_argument("--batches", type=int, default=2, help="length buckets in an update")
    parser.add_argument("--engine", choices=("ddp", "fsdp", "deepspeed"), default="ddp")
    parser.add_argument("--estimate", action="store_true")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    if options.estimate:
        estimate()
        return 0
    settings = {
        **({"data.train": options.data} if options.data else {}),
        "data.batches_per_step": options.batches,
        "train.precision": options.precision,
        "engine.device": "cpu",
    }
    run = partial(harness.rcp_training, "wmt_big", warmup=options.warmup, steps=options.steps)
    two = partial(run, {**settings, "engine.use": options.engine}, processes=2)
    contenders = {"one process": partial(run, settings), f"two processes, {options.engine}": two}
    contenders["two unrelated runs"] = partial(side_by_side, partial(run, settings))
    alone, together, _ = harness.compare(contenders, options.rounds).values()
    ratio = together.tokens_per_second / alone.tokens_per_second
    return 0 if harness.target("two processes", ratio, 1.7) else 1


if __name__ == "__main__":
    sys.exit(main())
