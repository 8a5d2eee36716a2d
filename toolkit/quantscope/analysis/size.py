"""Where a checkpoint's bytes are, from its headers."""

from dataclasses import dataclass

from quantscope.checkpoints.checkpoint import Checkpoint
from quantscope.checkpoints.names import is_table
from quantscope.checkpoints.tensors import FLOATS


@dataclass(frozen=True)
class Sizes:
    weights: int  # how many are quantized
    packed: int  # their bytes
    expanded: int  # their bytes in the model's float dtype
    embeddings: int  # bytes of the token embedding and the output head, where those are left in float
    other: int  # bytes of everything else
    dtype: str
    tied: bool  # the head is the embedding, and is not stored

    @property
    def total(self) -> int:
        return self.packed + self.embeddings + self.other

    @property
    def float_total(self) -> int:
        return self.expanded + self.embeddings + self.other

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.packed / self.weights


def sizes(checkpoint: Checkpoint) -> Sizes:
    specs = checkpoint._require_specs().values()
    weights, packed = sum(spec.weights for spec in specs), sum(spec.nbytes for spec in specs)
    entries = (tensor.entry for tensor in checkpoint._unquantized.values())
    tables = [entry for entry in entries if entry.dtype in FLOATS and len(entry.shape) == 2 and is_table(entry.name)]
    embeddings = sum(entry.nbytes for entry in tables)
    return Sizes(
        weights=weights,
        packed=packed,
        expanded=weights * checkpoint._dtype.itemsize,
        embeddings=embeddings,
        other=checkpoint.nbytes - packed - embeddings,
        dtype=str(checkpoint._dtype).removeprefix("torch."),
        tied=bool(checkpoint._config.get("tie_word_embeddings")) and len(tables) == 1,
    )
