"""The KV cache: the keys and values of every token so far, so that a new token need not redo them.

Each head has a row of cells, one for each token. A sequence owns a run of cells that starts at
`first_cell`, and the token at position p lives in cell `first_cell + p`. Both numbers stay in device
memory, where a copy can change them between two replays of the same graph.
"""

from typing import NamedTuple

import torch


class LayerCache(NamedTuple):
    """One layer's cache, and where the current batch goes in it."""

    keys: torch.Tensor  # [kv_heads, cells, head_dim]
    values: torch.Tensor  # [kv_heads, cells, head_dim]
    first_cell: torch.Tensor  # one int32
    position: torch.Tensor  # one int32: that of the batch's first token

    @property
    def bytes_per_token(self) -> int:
        n_kv_heads, _, head_dim = self.keys.shape
        return 2 * n_kv_heads * head_dim * self.keys.element_size()
