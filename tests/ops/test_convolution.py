import flax.linen as nn
import pytest

from noisy_sed.ops.convolution import convolve
from tests.ops.comparison import assert_trees_close, compute_value_and_gradients, generate_normal


@pytest.mark.parametrize(
    ("row_count", "column_count", "channel_count", "kernel_size"),
    [
        # Winograd
        (25, 48, 3, 5),
        (6, 24, 4, 5),
        (1, 2, 2, 5),
        (25, 24, 4, 3),
        (13, 7, 5, 3),
        (1, 1, 2, 3),
        # Single channel
        (10, 12, 1, 5),
        (7, 9, 1, 3),
        (5, 6, 1, 5),
        # Pointwise
        (5, 3, 4, 1),
    ],
)
def test_convolution_matches_flax(row_count, column_count, channel_count, kernel_size):
    x = generate_normal(3, row_count, column_count, channel_count)
    kernel = generate_normal(kernel_size, kernel_size, channel_count, 6)
    layer = nn.Conv(6, (kernel_size, kernel_size), use_bias=False)
    expected = compute_value_and_gradients(lambda x, kernel: layer.apply({"params": {"kernel": kernel}}, x), x, kernel)
    actual = compute_value_and_gradients(lambda x, kernel: convolve(x, kernel, cpu_kernels=True), x, kernel)
    assert_trees_close(actual, expected, 5e-5)


def test_pointwise_gradient_in_blocks_of_rows_matches_xla(monkeypatch):
    monkeypatch.setattr("noisy_sed.ops.convolution._MIN_BLOCK_ROWS", 100)
    x, kernel = generate_normal(6, 12, 16, 3), generate_normal(1, 1, 3, 6)
    expected, actual = (
        compute_value_and_gradients(lambda x, kernel, flag=flag: convolve(x, kernel, flag), x, kernel)
        for flag in (False, True)
    )
    assert_trees_close(actual, expected, 5e-5)
