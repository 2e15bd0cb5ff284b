"""Read the padding out of a decoder's attention mask."""

import torch
from torch import Tensor

HIDDEN = -1e4  # the mildest number that models add to a score to hide its key


def real_tokens(mask: Tensor, queries: int, keys: int) -> Tensor | None:
    """Which tokens up to the last query are no padding: [B,L]. None for a mask that means something else.

    L is less than `keys` where a cache has spare room.
    """
    visible = mask if mask.dtype == torch.bool else mask == 0
    if visible is not mask and not (visible | (mask <= HIDDEN)).all():
        return None
    visible = visible[(None,) * (4 - mask.ndim)].expand(-1, -1, queries, keys)
    real, places = visible[:, 0, -1], torch.arange(keys, device=mask.device)
    # A real token is first seen by its own query, which tells how many tokens precede the queries.
    first_rows = visible[:, 0].byte().argmax(1)
    past = int((places - first_rows).where(real, -1).max())
    if not 0 <= past <= keys - queries or (queries > 1 and not first_rows.any()):
        return None
    expected = real[:, None, None] & (places <= places[past : past + queries, None])
    return real[:, : past + queries] if (visible == expected).all() else None
