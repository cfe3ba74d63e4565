import numpy as np
import pandas as pd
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


def test_feature_noise_has_one_deviation_for_all_classes():
    clean, noisy = clean_and_noisy(two_classes(), 0.5, noise_kind="feature", standardize=False)
    for label in (0, 1):
        added = (noisy.train.x - clean.train.x)[clean.train.y == label]
        np.testing.assert_allclose(added.std(0), 0.5 * clean.train.x.std(0), rtol=0.04)


def test_label_noise_redraws_its_share_of_training_and_validation_labels_from_all_classes():
    x, y = np.arange(20_000.0), np.arange(20_000) % 10 // 4
    clean, noisy = clean_and_noisy((x, y), 0.3, noise_kind="label")
    for split in ("train", "val"):
        before, after = getattr(clean, split), getattr(noisy, split)
        assert torch.equal(before.x, after.x)
        moves = pd.crosstab(before.y.numpy(), after.y.numpy(), normalize="index")
        np.testing.assert_allclose(moves, 0.7 * np.eye(3) + 0.1, atol=0.035)
    torch.testing.assert_close(noisy.test[:], clean.test[:], rtol=0, atol=0)


def test_label_noise_redraws_a_continuous_target_from_the_training_targets():
    x = np.arange(1000.0)
    clean, noisy = clean_and_noisy((x, x + 0.5), 0.4, noise_kind="label")
    assert int((noisy.train.y != clean.train.y).sum()) == pytest.approx(240, abs=3)
    assert torch.isin(noisy.val.y[noisy.val.y != clean.val.y], clean.train.y).sum() == 80


@pytest.mark.parametrize("kind", ["class", "feature"])
def test_the_numeric_features_are_those_that_take_noise(kind):
    table = pd.DataFrame({"city": ["a", "b", "c"] * 20, "age": range(60), "y": [0, 1] * 30})
    clean, noisy = clean_and_noisy(table, 1.0, target="y", noise_kind=kind)
    assert noisy.numeric_features.tolist() == [True, False, False, False]
    assert torch.equal((noisy.train.x != clean.train.x).any(0), noisy.numeric_features)
