from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.data import _update_dataloader

from lipreg.data import NoisyDataModule
from lipreg.data.augmentation import crop_and_flip, draw_moves
from lipreg.models import MLP

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def numbered(rows, **options):
    source = np.arange(rows, dtype=float), np.arange(rows) % 2
    return NoisyDataModule(source, standardize=False, val_split=0.0, test_split=0.0, **options)


def images():
    pixels = np.random.default_rng(0).integers(256, size=(50, 3, 6, 6), dtype=np.uint8)
    return NoisyDataModule((pixels, np.arange(50) % 2), batch_size=8, noise=0.5, augment=True)


def served(loader):
    return [x.flatten().long().tolist() for x, _ in loader]


@settings(max_examples=30)
@given(rows=st.integers(2, 40), batch_size=st.integers(1, 12))
def test_an_epoch_serves_each_row_once_and_no_last_batch_of_one(rows, batch_size):
    loader = numbered(rows, batch_size=batch_size).train_dataloader()
    batches = served(loader)
    seen = [row for batch in batches for row in batch]
    assert len(batches) == len(loader)
    assert len(seen) == len(set(seen)) == rows - (rows % batch_size == 1)
    assert min(map(len, batches)) >= min(2, batch_size)


def test_a_plain_loop_gets_the_epochs_that_lightning_would_ask_for():
    plain = numbered(20).train_dataloader()
    epochs = [served(plain) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    direct = numbered(20).train_dataloader()
    direct.sampler.set_epoch(2)
    assert served(direct) == epochs[2]


def test_lightning_shards_the_rows_anew_each_epoch():
    def shard(rank, epoch):
        loader = numbered(18, batch_size=4).train_dataloader()
        loader = _update_dataloader(loader, DistributedSamplerWrapper(loader.sampler, num_replicas=2, rank=rank))
        loader.sampler.set_epoch(epoch)
        batches = served(loader)
        assert [len(batch) for batch in batches] == [4] * len(loader) == [4, 4]  # each rank's ninth row is alone
        return set(np.ravel(batches))

    assert not shard(0, epoch=0) & shard(1, epoch=0)
    assert not shard(0, epoch=1) & shard(1, epoch=1)
    assert shard(0, epoch=0) != shard(0, epoch=1)


@pytest.mark.filterwarnings("error:You're resuming from a checkpoint that ended before the epoch ended")
@pytest.mark.parametrize("when", [{}, {"save_on_train_epoch_end": False}, {"every_n_train_steps": 2}])
def test_a_resumed_run_is_bit_identical(when):
    def fit(resume=None):
        torch.manual_seed(0)
        model = MLP((3, 6, 6), 2, (8,), dropout=0.3, batch_norm=True, milestones=(2,))
        saver = ModelCheckpoint("resumed" if resume else "saved", save_top_k=-1, **when)
        L.Trainer(max_epochs=3, callbacks=[saver], **QUIET).fit(model, images(), ckpt_path=resume, weights_only=True)
        return model.state_dict()

    expected = fit()
    checkpoints = list(Path("saved").iterdir())
    assert len(checkpoints) >= 3
    for checkpoint in checkpoints:
        torch.testing.assert_close(fit(checkpoint), expected, rtol=0, atol=0, msg=str(checkpoint))


def test_a_trainer_predicts_in_order_and_fits_without_validation_rows():
    data, model = images(), MLP((3, 6, 6), 2, (8,))
    outputs = L.Trainer(**QUIET).predict(model, data)
    torch.testing.assert_close(torch.cat(outputs), model(data.test[:][0]))
    trainer = L.Trainer(max_epochs=1, **QUIET)
    trainer.fit(MLP((1,), 2), numbered(10))
    assert set(trainer.callback_metrics) == {"train/loss"}


@settings(max_examples=20)
@given(
    shape=st.tuples(st.integers(1, 6), st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)), floats=st.booleans()
)
def test_crops_and_flips_equal_those_of_single_images(shape, floats):
    generator = np.random.default_rng(0)
    pixels = generator.integers(1, 256, size=shape).astype(np.float32 if floats else np.uint8)
    moves = draw_moves(len(pixels), generator)
    for image, (top, left, flip), actual in zip(pixels, moves, crop_and_flip(pixels, moves), strict=True):
        padded = F.pad(torch.from_numpy(image).flip([-1] if flip else []), [4] * 4)
        np.testing.assert_array_equal(actual, padded[:, top : top + shape[2], left : left + shape[3]])


def test_every_move_occurs_and_only_training_batches_are_moved():
    assert len(np.unique(draw_moves(5000, np.random.default_rng(0)), axis=0)) == 9 * 9 * 2
    data = images()
    assert torch.equal(torch.cat([x for x, _ in data.evaluation_loader("train")]), data.train[:][0])
    loader = data.train_dataloader()
    black = [sorted((x == -1).sum((1, 2, 3)).tolist() for x, _ in loader) for _ in range(2)]
    assert max(map(max, black[0])) > 0
    assert black[0] != black[1]


@pytest.mark.parametrize("data", [images(), numbered(10)])
def test_changing_a_batch_leaves_the_stored_rows_alone(data):
    for x, _ in data.evaluation_loader("train"):
        x.fill_(float("nan"))
    assert data.train.x.isfinite().all()


def test_flips_alone_mirror_some_images_and_move_none():
    pixels = np.random.default_rng(0).integers(256, size=(60, 3, 5, 6), dtype=np.uint8)
    data = NoisyDataModule((pixels, np.arange(60) % 2), augment="flip").variant(noise=0.0, seed=0)
    ((served, _),), (stored, _) = data.train_dataloader(), data.train[:]
    same, mirrored = ((served[:, None] == each).flatten(2).all(2).any(1) for each in (stored, stored.flip(3)))
    assert (same ^ mirrored).all()
    assert 0.2 < mirrored.float().mean() < 0.8
    with pytest.raises(ValueError, match="augment"):
        NoisyDataModule("digits", augment="crop")
