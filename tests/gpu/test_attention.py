import pytest
import torch

from nemo_rl_moe.backend.spans import Span, SpanAttention
from tests.test_spans import check_against_dense

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def test_spans_equal_dense_attention():
    check_against_dense([[33, 1, 17], [5, 40]], torch.device("cuda"), batch_small=None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("key_width", "value_width"), [(128, 128), (192, 128)])
def test_40k_tokens_need_less_memory_than_one_mask(dtype, key_width, value_width):
    tokens, prompt = 40960, range(1024)
    rest = range(len(prompt), tokens)
    attention = SpanAttention([Span(prompt, (prompt,)), Span(rest, (prompt, rest))], torch.device("cuda"))
    shapes = ((2, key_width), (1, key_width), (1, value_width))
    inputs = [torch.randn(tokens, *shape, dtype=dtype, device="cuda", requires_grad=True) for shape in shapes]
    torch.cuda.reset_peak_memory_stats()
    attention(*inputs, 0.1).sum().backward()
    assert torch.cuda.max_memory_allocated() < tokens * len(rest)
