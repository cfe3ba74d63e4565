import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lipreg.data import NoisyDataModule, add_noise


def two_classes(rows=20_000):
    generator = np.random.default_rng(0)
    y = generator.integers(2, size=rows)
    deviations = np.array([[1.0, 0.1, 5.0], [3.0, 2.0, 0.5]])
    return generator.normal(100.0 * y[:, None], deviations[y]), y


def clean_and_noisy(source, noise, **options):
    data = NoisyDataModule(source, **options)
    return data.variant(noise=0.0, seed=0), data.variant(noise=noise, seed=0)


@pytest.mark.parametrize("standardize", [True, False])
def test_noise_has_the_deviation_of_each_class_and_feature(standardize):
    clean, noisy = clean_and_noisy(two_classes(), 0.7, standardize=standardize)
    (x, y), (x_noisy, y_noisy) = clean.train[:], noisy.train[:]
    assert torch.equal(y, y_noisy)
    for label in (0, 1):
        unit = (x_noisy - x)[y == label].numpy() / (0.7 * x[y == label].numpy().std(0))
        np.testing.assert_allclose(unit.mean(0), 0, atol=0.05)
        np.testing.assert_allclose(np.cov(unit.T), np.eye(3), atol=0.06)


@pytest.mark.parametrize("source", ["digits", "breast_cancer", two_classes(200)])
def test_validation_and_test_data_are_untouched(source):
    clean, noisy = clean_and_noisy(source, 3.0)
    assert not torch.equal(clean.train.x, noisy.train.x)
    torch.testing.assert_close((noisy.val[:], noisy.test[:]), (clean.val[:], clean.test[:]), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_the_users_arrays_are_not_changed(shape):
    x, y = torch.randn(50, *shape), torch.arange(50) % 2
    before = x.clone()
    NoisyDataModule((x, y), noise=1.0, standardize=False).setup()
    assert torch.equal(x, before)


def test_a_continuous_target_takes_the_deviation_over_all_rows():
    x, _ = two_classes()
    clean, noisy = clean_and_noisy((x, x[:, 0] + 0.5), 2.0)
    np.testing.assert_allclose((noisy.train.x - clean.train.x).std(0), 2.0, rtol=0.03)


def test_images_get_noise_in_the_units_of_the_input():
    images = np.random.default_rng(0).integers(256, size=(3000, 1, 2, 2), dtype=np.uint8)
    clean, noisy = clean_and_noisy((images, np.arange(3000) % 2), 0.5)
    x, x_noisy = clean.train[:][0], noisy.train[:][0]
    assert clean.train.x.dtype == torch.uint8
    assert (x.min(), x.max()) == (-1, 1)
    assert float((x_noisy - x).std() / x.std()) == pytest.approx(0.5, rel=0.05)


@settings(max_examples=30)
@given(labels=st.lists(st.integers(0, 6), min_size=1, max_size=30), level=st.floats(0, 10))
def test_noise_follows_algorithm_1_even_for_classes_of_one_and_constant_features(labels, level):
    y = np.array(labels)
    x = np.random.default_rng(1).normal(size=(len(y), 3)).astype(np.float32)
    x[:, 0] = 7
    unit = np.random.default_rng(2).standard_normal(x.shape, dtype=np.float32)
    expected = [row + level * x[y == label].std(0) * draw for row, label, draw in zip(x, y, unit, strict=True)]
    noisy = add_noise(torch.from_numpy(x), torch.from_numpy(y), level, np.random.default_rng(2))
    np.testing.assert_allclose(noisy, expected, atol=1e-4)
