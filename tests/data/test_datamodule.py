import pickle

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import Dataset, TensorDataset

from lipreg.data import NoisyDataModule, memory


def ready(source, **options):
    data = NoisyDataModule(source, **options)
    data.setup()
    return data


def numbered(labels):
    """Arrays whose only feature is the row's number."""
    return np.arange(len(labels), dtype=float), np.asarray(labels)


def row_numbers(data):
    return [split.x.flatten().long().tolist() for split in (data.train, data.val, data.test)]


@settings(max_examples=30)
@given(sizes=st.lists(st.integers(3, 40), min_size=2, max_size=5), seed=st.integers(0, 2**40))
def test_splits_share_out_every_row_and_every_class(sizes, seed):
    y = np.repeat(range(len(sizes)), sizes)
    train, val, test = row_numbers(ready(numbered(y), seed=seed, standardize=False))
    assert sorted(train + val + test) == list(range(len(y)))
    assert len(val) == len(test) == round(0.2 * len(y))
    np.testing.assert_allclose(np.bincount(y[train]), 0.6 * np.array(sizes), atol=2)


def test_a_class_of_one_sample_goes_to_training():
    data = ready(numbered([0] * 30 + [1]), noise=1.0)
    assert data.train.y.sum() == 1
    assert data.train.x.isfinite().all()


def test_everything_depends_on_the_seed_and_leaves_global_generators_alone():
    def batches(seed, global_seed):
        L.seed_everything(global_seed, verbose=False)
        before = torch.get_rng_state(), np.random.get_state()[1].copy()
        data = NoisyDataModule("breast_cancer", noise=1.0, seed=seed)
        x = torch.cat([x for loader in (data.train_dataloader(), data.val_dataloader()) for x, _ in loader])
        assert torch.equal(torch.get_rng_state(), before[0])
        assert (np.random.get_state()[1] == before[1]).all()
        return x

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.environ", {})  # seed_everything would leave its seed there
        assert torch.equal(batches(1, global_seed=1), batches(1, global_seed=2))
        assert not torch.equal(batches(1, global_seed=1), batches(2, global_seed=1))


def test_scaling_comes_from_training_rows_alone():
    x, y = np.random.default_rng(0).normal(5, 3, (100, 2)), np.arange(100) % 2
    x[:, 1] = 0.1
    train, val, _ = row_numbers(ready(numbered(y), standardize=False))
    x[val, 0] += 1000
    data = ready((x, y))
    np.testing.assert_allclose(data.val.x[:, 0], (x[val, 0] - x[train, 0].mean()) / x[train, 0].std(), rtol=1e-6)
    np.testing.assert_allclose(data.train.x[:, 1], 0, atol=1e-12)
    assert torch.equal(data.transform(x[val]), data.val.x)


def test_a_subsample_is_fair_to_sorted_classes_and_keeps_the_other_splits():
    source = numbered([0] * 800 + [1] * 200)
    whole, part = ready(source, standardize=False), ready(source, standardize=False, max_train_rows=50)
    assert part.train.y.bincount().tolist() == [40, 10]
    assert set(row_numbers(part)[0]) < set(row_numbers(whole)[0])
    assert row_numbers(part)[1:] == row_numbers(whole)[1:]
    assert ready(source, max_eval_rows=10).test.y.bincount().tolist() == [8, 2]


@pytest.mark.parametrize(
    ("y", "task", "classes"),
    [
        (["b", "a"] * 50, None, ["a", "b"]),
        ([-1.0, 1.0] * 50, None, [-1, 1]),
        ([True, False] * 50, None, [False, True]),
        ([*range(24), 25] * 4, None, [*range(24), 25]),
        (list(range(100)), None, None),
        (list(range(1900, 1950)) * 2, None, None),
        ([0.5, 1.5] * 50, None, None),
        ([1, 2] * 50, "regression", None),
        ([0.5, 1.5] * 50, "classification", [0.5, 1.5]),
    ],
)
def test_the_target_is_read_as_classes_or_as_continuous_and_can_be_decoded(y, task, classes):
    data = ready(numbered(y), task=task)
    assert (data.classes, data.num_classes) == (classes, classes and len(classes))
    rows = row_numbers(ready(numbered(y), task=task, standardize=False))[1]
    output = torch.eye(len(classes))[data.val.y] if classes else data.val.y[:, None]
    assert data.decode(output) == pytest.approx([y[row] for row in rows], abs=1e-4)


class WithoutFloat64(torch.Tensor):
    """A stand-in for a tensor on Apple's MPS, which must be moved to the CPU before it is cast to float64."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cpu:
            return args[0].as_subclass(torch.Tensor)
        assert function is not torch.Tensor.double
        assert not any(argument is torch.float64 for argument in (*args, *(kwargs or {}).values()))
        return super().__torch_function__(function, types, args, kwargs)


def test_decoding_asks_no_device_for_float64():
    data = ready(numbered([0.5, 2.5] * 10), val_split=0, test_split=0)
    assert data.decode(torch.tensor([[-1.0], [2.0]]).as_subclass(WithoutFloat64)) == [0.5, 3.5]


def test_npz_keeps_its_test_set_and_puts_channels_first():
    images = np.random.default_rng(0).integers(256, size=(30, 5, 6, 3), dtype=np.uint8)
    labels = np.arange(30)[:, None] % 2
    np.savez("images.npz", x_train=images[:20], y_train=labels[:20], x_test=images[20:], y_test=labels[20:])
    data = ready("images.npz")
    assert (data.input_shape, len(data.train), len(data.val)) == ((3, 5, 6), 16, 4)
    assert {x.numpy().tobytes() for x in data.test.x} == {x.transpose(2, 0, 1).tobytes() for x in images[20:]}
    assert data.fixed_test_set
    assert not ready((images, labels)).fixed_test_set
    halved = ready("images.npz", val_split="half_test")
    assert (len(halved.train), len(halved.val), len(halved.test)) == (20, 5, 5)


def test_npz_is_never_unpickled_and_says_what_it_lacks():
    np.savez("objects.npz", x=np.array([{}, {}]), y=[0, 1])
    with pytest.raises(ValueError, match="Object arrays cannot be loaded"):
        ready("objects.npz")
    np.savez("other.npz", features=[1, 2])
    with pytest.raises(ValueError, match=r"holds \['features'\]. It needs x and y"):
        ready("other.npz")


def test_a_dataset_keeps_its_scaling_and_its_class_numbers():
    x, y = 10 * torch.randn(20, 3), torch.tensor([0, 4] * 10)
    data = ready(TensorDataset(x, y), val_split=0.0, test_split=0.0)
    assert data.num_classes == 5
    assert sorted(zip(data.train.x.tolist(), data.train.y.tolist(), strict=True)) == sorted(
        zip(x.tolist(), y.tolist(), strict=True)
    )


class RandomlyTransformed(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.rand(3), index % 2


def test_a_random_transform_is_reported_and_gives_every_rank_the_same_samples():
    with pytest.warns(UserWarning, match="random transform"):
        first, second = ready(RandomlyTransformed()), torch.manual_seed(9) and ready(RandomlyTransformed())
    assert torch.equal(first.train.x, second.train.x)


def test_a_variant_equals_a_new_module_and_needs_no_file(tmp_path):
    x, y = numbered([0, 1] * 20)
    np.savez("rows.npz", x=x, y=y)
    expected, original = ready("rows.npz", noise=2.0, seed=3), ready("rows.npz")
    before = original.train.x.clone()
    (tmp_path / "rows.npz").unlink()
    for data in (original, pickle.loads(pickle.dumps(original))):
        assert torch.equal(data.variant(noise=2.0, seed=3).train.x, expected.train.x)
    assert torch.equal(original.train.x, before)


def test_a_dataset_too_large_for_memory_is_refused_at_its_first_item(monkeypatch):
    monkeypatch.setattr(memory, "total_memory", lambda: 1e9)
    with pytest.raises(ValueError, match="The Dataset is too large"):
        ready(TensorDataset(torch.zeros(1, 1000).expand(10**8, -1), torch.zeros(1).expand(10**8)))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("digit", {}, "Unknown data set 'digit'. Choose from digits, breast_cancer"),
        ("absent.csv", {"target": "y"}, "There is no file absent.csv"),
        (3, {}, "source must be"),
        ("digits", {"noise": -1}, "noise must be"),
        ("digits", {"noise": float("nan")}, "noise must be"),
        ("digits", {"batch_size": 0}, "batch_size must be"),
        ("digits", {"seed": -1}, "seed must be"),
        ("digits", {"val_split": 1.0}, "val_split, unless it is 'half_test', must be below 1"),
        ("digits", {"test_split": "all"}, "test_split must be"),
        ("digits", {"val_split": 0.5, "test_split": 0.5}, "for training"),
        ("digits", {"task": "ranking"}, "task must be 'classification', 'regression' or None"),
        ("digits", {"noise_kind": "input"}, "noise_kind must be 'class', 'feature' or 'label'"),
        ("digits", {"noise_kind": "label", "noise": 1.5}, "share of the labels"),
        ("digits", {"target": "y"}, "describe a table"),
        ("digits", {"augment": True}, "needs images"),
        (([[1.0], [np.nan], [2.0]], [0, 1, 0]), {}, "x has NaN or infinity in 1 of its rows, first in row 1"),
        (([1, 2, 3], ["a", None, "b"]), {}, "y has a missing value"),
        (([1, 2, 3], [0, 1]), {}, "one target for each"),
        ((["a", "b"], [0, 1]), {}, "must hold numbers"),
        (numbered(np.arange(100.0) % 25), {}, "from 0 to 24 could be classes or amounts"),
        (numbered([1] * 10), {}, "At least two classes"),
        (numbered([f"id{i}" for i in range(50)]), {}, "too many for classes"),
        (numbered(["a", "b"] * 5), {"task": "regression"}, "needs a numeric target"),
    ],
)
def test_bad_input_names_its_cause(source, options, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        NoisyDataModule(source, **options).train_dataloader()
