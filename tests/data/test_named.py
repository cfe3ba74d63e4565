"""Every address here is a server on loopback that the test starts, with made-up files in the publishers' formats."""

import gzip
import hashlib
import io
import pickle
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from sklearn.datasets import _covtype
from torchvision import datasets

from lipreg.data import NAMES, NoisyDataModule, named

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Retry downloading")
ADULT_ROW = "{}, State-gov, 7, HS-grad, 9, Divorced, ?, Wife, White, Male, 0, 0, 40, {}, {}\n"


def md5(content):
    return hashlib.md5(content).hexdigest()


def adult_files():
    train = "".join(ADULT_ROW.format(age, "Peru", "<=50K") for age in range(10))
    test = "".join(ADULT_ROW.format(age, "Cuba", ">50K.") for age in range(10, 20))
    return {"adult.data": f"{train}\n".encode(), "adult.test": f"|1x3 Cross validator\n{test}\n".encode()}


def idx_files():
    """Each image is filled with its own label."""
    files = {}
    for part, count in (("train", 50), ("t10k", 20)):
        labels = np.arange(count, dtype=np.uint8) % 10
        files[f"{part}-images-idx3-ubyte.gz"] = gzip.compress(bytes(16) + labels.repeat(784).tobytes(), mtime=0)
        files[f"{part}-labels-idx1-ubyte.gz"] = gzip.compress(bytes(8) + labels.tobytes(), mtime=0)
    return files


def cifar_archive(kind, patch):
    labels = list(range(10)) * 2
    batch = pickle.dumps({"data": np.uint8(labels).repeat(3072).reshape(-1, 3072), "labels": labels})
    meta = pickle.dumps({kind.meta["key"]: []})
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, content in {"train": batch, "test": batch, "meta": meta}.items():
            member = tarfile.TarInfo(f"{kind.base_folder}/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    patch(kind, "train_list", [["train", md5(batch)]])
    patch(kind, "test_list", [["test", md5(batch)]])
    patch(kind, "meta", {**kind.meta, "filename": "meta", "md5": md5(meta)})
    patch(kind, "tgz_md5", md5(archive.getvalue()))
    return archive.getvalue()


def svhn_file():
    file, labels = io.BytesIO(), np.arange(1, 11, dtype=np.uint8)
    scipy.io.savemat(file, {"X": np.broadcast_to(labels % 10, (32, 32, 3, 10)), "y": labels[:, None]})
    return file.getvalue()


@pytest.fixture(autouse=True)
def published(monkeypatch):
    """Point every named set at a local server, and return its files by name."""
    files, patch = {}, monkeypatch.setattr

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content = files.get(self.path[1:])
            self.send_response(404 if content is None else 200)
            self.end_headers()
            self.wfile.write(content or b"")

        def log_message(self, *args):
            pass

    def publish(new):
        files.update(new)
        return {name: md5(content) for name, content in new.items()}

    server = HTTPServer(("127.0.0.1", 0), Handler)
    url = f"http://127.0.0.1:{server.server_port}/"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    patch(named, "ADULT_URL", url)
    patch(named, "ADULT_FILES", publish(adult_files()))
    patch(named, "COD_RNA_URL", url)
    patch(named, "COD_RNA_FILES", publish(dict.fromkeys(named.COD_RNA_FILES, b"-1 1:3 8:0.5 \n1 2:4 \n" * 5)))
    files["covtype"] = gzip.compress("".join(f"{row}," * 54 + f"{row % 7 + 1}\n" for row in range(35)).encode())
    checksum = hashlib.sha256(files["covtype"]).hexdigest()
    patch(_covtype, "ARCHIVE", _covtype.ARCHIVE._replace(url=url + "covtype", checksum=checksum))
    patch("sklearn.datasets._base.time.sleep", lambda seconds: None)
    for kind in (datasets.MNIST, datasets.FashionMNIST):
        patch(kind, "mirrors", [url])
        patch(kind, "resources", list(publish(idx_files()).items()))
    for kind in (datasets.CIFAR100, datasets.CIFAR10):
        files[kind.filename] = cifar_archive(kind, patch)
        patch(kind, "url", url + kind.filename)
    checksums = publish(dict.fromkeys(datasets.SVHN.split_list, svhn_file()))
    patch(datasets.SVHN, "split_list", {name: [url + name, name, value] for name, value in checksums.items()})

    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    yield files
    server.shutdown()
    server.server_close()


def ready(name, **options):
    data = NoisyDataModule(name, data_dir="data", **options)
    data.setup()
    return data


EXPECTED = {
    "digits": ((64,), 10, [1079, 359, 359]),
    "breast_cancer": ((30,), 2, [341, 114, 114]),
    "adult": ((14,), 2, [12, 4, 4]),
    "cod_rna": ((8,), 2, [18, 6, 6]),
    "covertype": ((54,), 7, [21, 7, 7]),
    "mnist": ((1, 28, 28), 10, [40, 10, 10]),
    "fashion_mnist": ((1, 28, 28), 10, [40, 10, 20]),
    "cifar10": ((3, 32, 32), 10, [16, 4, 20]),
    "cifar100": ((3, 32, 32), 100, [16, 4, 20]),
    "svhn": ((3, 32, 32), 10, [16, 4, 10]),
}


@pytest.mark.parametrize("name", NAMES)
def test_a_set_is_downloaded_once_and_split_as_in_the_papers(name, published):
    for _ in ("downloaded", "from the folder"):
        data = ready(name)
        splits = data.train, data.val, data.test
        assert (data.input_shape, data.num_classes, [len(split) for split in splits]) == EXPECTED[name]
        if len(data.input_shape) == 3:
            assert all((split.x == split.y.view(-1, 1, 1, 1)).all() for split in splits)
        assert (data.train_dataloader().dataset.augmentation_seed is not None) == name.startswith("cifar")
        published.clear()


@pytest.mark.parametrize("name", ["adult", "covertype", "Fashion-MNIST", "CIFAR-10", "svhn"])
def test_a_failed_download_says_which_file_to_put_where(name, published):
    published.clear()
    with pytest.raises(FileNotFoundError, match=r"The download failed \(.*404.*\). Put in .*data.*:\n  http"):
        ready(name)


def test_a_corrupt_download_is_not_kept(published):
    published["adult.test"] += b"1"
    with pytest.raises(FileNotFoundError, match="corrupted"):
        ready("adult")
    assert [path.name for path in Path("data/adult").iterdir()] == ["adult.data"]


def place(folder, files):
    Path("data", folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        Path("data", folder, name).write_bytes(content)


def test_files_placed_by_hand_are_used_gzipped_or_not_and_checked(published):
    place("covertype", {"covtype.data.gz": published["covtype"]})
    place("MNIST/raw", idx_files())
    place("adult", {f"{name}.gz": gzip.compress(content) for name, content in adult_files().items()})
    place("cod-rna", {name: published[name] for name in ("cod-rna", "cod-rna.t")})
    published.clear()
    assert ready("covertype").classes == [1, 2, 3, 4, 5, 6, 7]
    assert len(ready("mnist").train) == 40
    assert ready("adult").classes == ["<=50K", ">50K"]
    with pytest.warns(UserWarning, match="without its third file"):
        assert len(ready("cod-rna").train) == 12
    place("adult", {"adult.data": ADULT_ROW.format(1, "Peru", "<=50K").encode()})
    with pytest.warns(UserWarning, match="adult.data differs from the published file"):
        ready("adult")


def test_adults_categories_are_single_features_that_take_noise():
    data = ready("adult", standardize=False)
    assert data.train.x[:, 13].tolist() == (data.train.y == 0).tolist()  # Cuba is 0 and Peru 1
    assert data.preprocessing.encoder.noisy == slice(14)
    assert data.numeric_features.nonzero().flatten().tolist() == [0, 2, 4, 10, 11, 12]


def test_only_covertypes_first_ten_features_are_amounts(published):
    assert ready("covertype").numeric_features.tolist() == [True] * 10 + [False] * 44
