"""Memory, measured by watching real tensors."""

import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def held_bytes(module: nn.Module) -> int:
    """The storage behind a module's parameters and buffers, with what is shared counted once."""
    storages = (tensor.untyped_storage() for tensor in chain(module.parameters(), module.buffers()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def transient_bytes(call: Callable[[], object]) -> int:
    """The most bytes of new tensors that are alive at once during `call`, its result included.

    Our kernels take their workspace as a tensor, so it counts. Scratch inside one of torch's own operators does not.
    """
    with _Watcher() as watcher:
        call()
    return int(watcher.peak)


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.alive = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for address, storage in _storages(result).items():
            if address not in given:
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, nbytes: int) -> None:
        self.alive += nbytes
        self.peak = max(self.peak, self.alive)


def _storages(tree: object) -> dict[int, Any]:
    storages = (leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return {storage.data_ptr(): storage for storage in storages}
