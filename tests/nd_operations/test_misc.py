"""The counterparts of MXNet's miscellaneous operators, against NumPy spellings of MXNet's definitions."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from benchmark.calls.worker import operators
from benchmark.nd_operations import misc_operators
from benchmark.rules.rule import RULES

LENGTHS = np.array([1, 5, 3])


def data(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-4, 4, shape)


def run(name, *arguments, **keywords):
    tensors = [torch.tensor(item) if isinstance(item, np.ndarray) else item for item in arguments]
    return operators.resolve(name)(*tensors, **keywords)


def test_there_are_sixteen():
    assert misc_operators.run_misc_operators_benchmarks.__name__ == "run_misc_operators_benchmarks"
    assert sum(rule.category == "misc" for rule in RULES.values()) == 16


def test_reset_arrays_zeroes_in_place_even_nan():
    arrays = [torch.tensor(data(3, 2)), torch.tensor([np.nan, np.inf])]
    run("reset_arrays", *arrays)
    assert [array.tolist() for array in arrays] == [np.zeros((3, 2)).tolist(), [0, 0]]


@pytest.mark.parametrize("value", [0.0, 1e308, np.nan, np.inf, -np.inf])
def test_all_finite_and_multi_all_finite(value):
    array = data(3, 4)
    array[2, 1:3] = value
    assert run("all_finite", array).item() == np.isfinite(array).all()
    assert run("multi_all_finite", data(2), array, data(5)).item() == np.isfinite(array).all()


def test_multi_sum_sq():
    arrays = [data(3, 4), data(5), data(2, 2, 2)]
    assert_allclose(run("multi_sum_sq", *arrays), [(array**2).sum() for array in arrays])


@pytest.mark.parametrize("count", [1, 2, 4])
def test_add_n_makes_a_new_tensor(count):
    arrays = [torch.tensor(data(3, 4, seed=seed)) for seed in range(count)]
    result = run("add_n", *arrays)
    assert_allclose(result, np.sum([data(3, 4, seed=seed) for seed in range(count)], axis=0))
    assert result.data_ptr() != arrays[0].data_ptr()


def test_multi_lars_keeps_the_rate_of_a_layer_of_zeros():
    lrs, weights, grads, wds = (abs(data(5, seed=seed)) for seed in range(4))
    weights[1] = grads[3] = 0
    expected = lrs.copy()
    for i in (0, 2, 4):
        expected[i] *= 0.01 * weights[i] ** 0.5 / (grads[i] ** 0.5 * 0.5 + wds[i] * weights[i] ** 0.5 + 1e-3)
    assert_allclose(run("multi_lars", lrs, weights, grads, wds, eta=0.01, eps=1e-3, rescale_grad=0.5), expected)


@pytest.mark.parametrize("scale", [2, 3])
def test_upsampling_nearest(scale):
    images = data(2, 3, 4, 5)
    assert_array_equal(run("upsampling", images, scale=scale), images.repeat(scale, 2).repeat(scale, 3))


def test_upsampling_bilinear_interpolates_between_pixel_centres():
    expected = images = data(2, 3, 4, 5)
    for axis in (2, 3):
        size = images.shape[axis]
        centres = (np.arange(2 * size) + 0.5) / 2 - 0.5
        expected = np.apply_along_axis(lambda line, x: np.interp(x, range(len(line)), line), axis, expected, centres)
    assert_allclose(run("upsampling", images, scale=2, sample_type="bilinear"), expected)


@pytest.mark.slow
def test_custom_add_one():
    x = torch.tensor(data(3, 4), requires_grad=True)
    result = run("custom_add_one", x)
    assert_array_equal(result.detach(), data(3, 4) + 1)
    assert_array_equal(torch.autograd.grad(result, x, torch.tensor(data(3, 4, seed=1)))[0], data(3, 4, seed=1))
    assert set(torch.library.opcheck(torch.ops.opperf.custom_add_one.default, (x,)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("shape", [(5, 3), (5, 3, 2), (5, 3, 2, 2)])
def test_sequence_operators_respect_each_length(shape):
    steps = data(*shape)
    reverse, masked = steps.copy(), steps.copy()
    for column, length in enumerate(LENGTHS):
        reverse[:length, column] = steps[:length, column][::-1]
        masked[length:, column] = -7
    assert_array_equal(run("sequence_reverse", steps, LENGTHS), reverse)
    assert_array_equal(run("sequence_mask", steps, LENGTHS, value=-7), masked)
    assert_array_equal(run("sequence_last", steps, LENGTHS), [steps[n - 1, i] for i, n in enumerate(LENGTHS)])


def test_sequence_operators_without_lengths_use_every_step():
    steps = data(5, 3, 2)
    assert_array_equal(run("sequence_reverse", steps), steps[::-1])
    assert_array_equal(run("sequence_mask", steps), steps)
    assert_array_equal(run("sequence_last", steps), steps[-1])


def test_cast_storage():
    dense = np.array([[0, 1.0, 0], [0, 0, 0], [2, 0, 3]])
    csr, rows = (run("cast_storage", dense, stype) for stype in ("csr", "row_sparse"))
    assert_array_equal(csr.crow_indices(), [0, *np.count_nonzero(dense, axis=1).cumsum()])
    assert_array_equal(csr.col_indices(), dense.nonzero()[1])
    assert_array_equal(csr.values(), dense[dense != 0])
    assert_array_equal(rows.indices()[0], np.flatnonzero(dense.any(axis=1)))
    assert_array_equal(rows.values(), dense[dense.any(axis=1)])
    for sparse in (csr, rows):
        assert_array_equal(run("cast_storage", sparse, "default"), dense)
    with pytest.raises(ValueError, match="stype must be"):
        run("cast_storage", dense, "coo")


def test_fill_element_0index_leaves_its_input():
    lhs, values, columns = torch.tensor(data(3, 4)), data(3, seed=1), np.array([3, 0, 3])
    expected = data(3, 4)
    expected[range(3), columns] = values
    assert_array_equal(run("fill_element_0index", lhs, values, columns), expected)
    assert_array_equal(lhs, data(3, 4))


def test_squeeze_clip_and_cumsum():
    array = data(1, 3, 4)
    assert_array_equal(run("squeeze", array, dim=0), array.squeeze(0))
    assert_array_equal(run("clip", array, min=-2, max=2), array.clip(-2, 2))
    assert_allclose(run("cumsum", array, dim=1), array.cumsum(1))
