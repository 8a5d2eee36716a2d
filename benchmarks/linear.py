"""One large layer in each mode, beside the time that reading its packed bytes takes.

With one row of input each weight is used once, so no kernel can beat reading the bytes. Several copies of the
weight take turns, so that none stays in cache.

    python benchmarks/linear.py [--ggml-peer ggml_peer.py --ggml-libs DIR]

The optional peer is a Python file whose `Ggml(DIR).linear(weight, rows, kind, threads)` returns a function that runs
llama.cpp's multiply on a float32 input.
"""

import argparse
import ctypes
import runpy
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import quantscope as qs
from common import print_machine, print_table, race
from quantscope.analysis.memory import transient_bytes

OUT, IN, COPIES = 14336, 4096, 6
ROUNDS = {1: 40, 4: 10, 16: 4, 64: 2, 256: 1}


def readers(layers: list[qs.QuantLinear]) -> dict[str, list[Callable[[], object]]]:
    """Two ways of reading the bytes. The faster one is the ceiling."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "read_bytes.so"), Path(__file__).with_name("read_bytes.c")
        subprocess.run(
            ["cc", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", source, "-o", library], check=True
        )
        read_bytes = ctypes.CDLL(str(library)).read_bytes
    read_bytes.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int

    def in_c(layer: qs.QuantLinear) -> object:
        return [read_bytes(held.data_ptr(), held.nbytes // 8, torch.get_num_threads()) for held in layer.buffers()]

    def in_torch(layer: qs.QuantLinear) -> object:
        return [held.view(torch.int64).sum() for held in layer.buffers()]

    return {read.__name__: [partial(read, layer) for layer in layers] for read in (in_c, in_torch)}


@torch.inference_mode()
def main(peer_file: str | None, peer_libs: str | None) -> None:
    torch.manual_seed(0)
    weights = [qs.quantize(torch.randn(OUT, IN) / 50, "mxfp4") for _ in range(COPIES)]
    layers = {mode: [qs.QuantLinear(w, dequant=mode) for w in weights] for mode in ("runtime", "load", "unfused")}
    peer = runpy.run_path(peer_file)["Ggml"](peer_libs) if peer_file else None

    table, ceiling = [], ""
    for rows, rounds in ROUNDS.items():
        # A different input for each copy: the time of one row depends a little on its values.
        inputs = [torch.randn(rows, IN).bfloat16() for _ in range(COPIES)]
        rivals = {mode: list(map(partial, copies, inputs)) for mode, copies in layers.items()}
        if peer:
            peers = [peer.linear(w.dequantize(), rows, "mxfp4", torch.get_num_threads()) for w in weights]
            rivals["llama.cpp"] = list(map(partial, peers, [x.float() for x in inputs]))
        seconds = race(rivals | (readers(layers["runtime"]) if rows == 1 else {}), rounds)

        ours, theirs = seconds["runtime"], seconds.get("llama.cpp")
        scratch = transient_bytes(rivals["runtime"][0]) - 2 * rows * OUT
        times = [f"{1e3 * seconds[name]:.2f}" if name in seconds else "–" for name in (*layers, "llama.cpp")]
        ratios = [f"{other / ours:.2f}×" if other else "–" for other in (seconds["load"], theirs)]
        table.append([rows, *times, *ratios, f"{scratch / 2**20:.1f}"])
        if rows == 1:
            read = min(seconds["in_c"], seconds["in_torch"])
            ceiling = (
                f"Reading the packed bytes takes {1e3 * read:.2f} ms: one row runs at {read / ours:.0%} of that speed."
            )

    print_machine()
    times = ["runtime, ms", "load, ms", "unfused, ms", "llama.cpp, ms"]
    print_table(["Rows", *times, "Speed over load", "Over llama.cpp", "Workspace, MiB"], table)
    print(f"\n{ceiling}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ggml-peer")
    parser.add_argument("--ggml-libs")
    arguments = parser.parse_args()
    main(arguments.ggml_peer, arguments.ggml_libs)
