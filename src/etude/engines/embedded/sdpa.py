"""torch's attention under a mask, with a kernel that is chosen deliberately."""

import torch
from torch import Tensor


def avoid_cudnn_attention() -> None:
    """Leaves masks to the memory-efficient kernel, for this whole process.

    torch prefers cuDNN's on Hopper. That builds a plan for each new shape, and under a mask its
    backward pass is wrong at some lengths.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, *, attn_mask: Tensor, scale: float
) -> Tensor:
    """Attention on states of [1, heads, tokens, size], where query heads may share a key head."""
    # Copies. With `enable_gqa` and a mask torch takes the math kernel, which keeps every score.
    # With an expanded view its efficient kernel gives a last, lone row the first row's mask.
    key, value = (s.repeat_interleave(query.shape[1] // s.shape[1], 1) for s in (key, value))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, key, value, attn_mask, scale=scale)
