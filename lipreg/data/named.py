"""The data sets of both papers, by name. Each reader takes the data folder."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from lipreg.data.downloads import find, manual_fallback, read_files
from lipreg.data.examples import HALF_TEST, Examples

ADULT_URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/adult/"
ADULT_FILES = {"adult.data": "5d7c39d7b8804f071cdd1f2a7c460872", "adult.test": "35238206dfdf7f1fe215bbb874adecdc"}
ADULT_COLUMNS = (
    "age,workclass,fnlwgt,education,education-num,marital-status,occupation,relationship,race,sex,capital-gain,"
    "capital-loss,hours-per-week,native-country,income"
)
COD_RNA_URL = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary/"
COD_RNA_FILES = {
    "cod-rna.r": "65205a3cd47cfad08679aca12c209af7",  # first: a folder with only the other two is not completed
    "cod-rna": "cd14eab76f391e288e6e8e592ae658dd",
    "cod-rna.t": "b876c22c86a33ef262342b12d2718655",
}
COVERTYPE_URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/covtype/covtype.data.gz"
COVERTYPE_INDICATORS = 44  # 4 wilderness areas and 40 soil types
HELD_OUT_IMAGES = 10_000


def digits(data_dir: Path) -> Examples:
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    return Examples(x, y, scaling="digits")


def breast_cancer(data_dir: Path) -> Examples:
    from sklearn.datasets import load_breast_cancer

    return Examples(*load_breast_cancer(return_X_y=True))


def adult(data_dir: Path) -> Examples:
    """Sharma's 14 features: each category is one number, and takes noise like the rest."""
    import pandas as pd

    content = b"\n".join(read_files(ADULT_URL, ADULT_FILES, data_dir / "adult"))
    table = pd.read_csv(io.BytesIO(content), names=ADULT_COLUMNS.split(","), skipinitialspace=True, comment="|")
    labels = table.pop("income").str.rstrip(".").to_numpy(str)
    text = table.select_dtypes(exclude="number").columns
    return Examples(table.astype(dict.fromkeys(text, "category")), labels, ordinal=True)


def cod_rna(data_dir: Path) -> Examples:
    from sklearn.datasets import load_svmlight_file

    folder = data_dir / "cod-rna"
    files = {name: md5 for name, md5 in COD_RNA_FILES.items() if find(folder, name)}
    if files.keys() == {"cod-rna", "cod-rna.t"}:
        rank_zero_warn(f"Reading cod-rna without its third file. For all rows, put {COD_RNA_URL}cod-rna.r in {folder}.")
    else:
        files = COD_RNA_FILES
    content = b"\n".join(read_files(COD_RNA_URL, files, folder))
    x, y = load_svmlight_file(io.BytesIO(content), n_features=8, zero_based=False)
    return Examples(x.toarray(), y.astype(int))


def covertype(data_dir: Path) -> Examples:
    folder = data_dir / "covertype"
    if path := find(folder, "covtype.data"):
        rows = np.loadtxt(path, dtype=np.int16, delimiter=",")
        return Examples(rows[:, :-1], rows[:, -1], indicators=COVERTYPE_INDICATORS)

    from sklearn.datasets import fetch_covtype

    with manual_fallback(folder, [COVERTYPE_URL]):
        x, y = fetch_covtype(data_home=data_dir, return_X_y=True)
    return Examples(x.astype(np.int16), y, indicators=COVERTYPE_INDICATORS)


def mnist(data_dir: Path, *, fashion: bool = False) -> Examples:
    from torchvision.datasets import MNIST, FashionMNIST

    kind, name = (FashionMNIST, "fashion-mnist") if fashion else (MNIST, "mnist")
    folder = data_dir / kind.__name__ / "raw"  # where torchvision itself leaves them
    files = read_files(kind.mirrors[0], dict(kind.resources), folder if folder.is_dir() else data_dir / name)
    images = [np.frombuffer(content, np.uint8, offset=16).reshape(-1, 1, 28, 28) for content in files[::2]]
    labels = [np.frombuffer(content, np.uint8, offset=8) for content in files[1::2]]
    return _images(images, labels, 10, halve_test=not fashion)


def cifar(data_dir: Path, *, classes: int) -> Examples:
    from torchvision.datasets import CIFAR10, CIFAR100

    kind = CIFAR10 if classes == 10 else CIFAR100
    folder = data_dir if (data_dir / kind.base_folder).is_dir() else data_dir / f"cifar{classes}"
    with manual_fallback(folder, [kind.url]):
        parts = [kind(folder, train=train, download=True) for train in (True, False)]
    images = [part.data.transpose(0, 3, 1, 2) for part in parts]
    return _images(images, [np.array(part.targets) for part in parts], classes, augment=True)


def svhn(data_dir: Path) -> Examples:
    from torchvision.datasets import SVHN

    folder = data_dir / "svhn"
    with manual_fallback(folder, [url for url, _, _ in SVHN.split_list.values()]):
        # The "extra" images are easier, so they go first: validation takes the last rows of "train".
        parts = [SVHN(folder, split=split, download=True) for split in ("extra", "train", "test")]
    return _images([part.data for part in parts], [part.labels for part in parts], 10)


def _images(
    images: list[np.ndarray], labels: list[np.ndarray], classes: int, *, halve_test: bool = False, augment: bool = False
) -> Examples:
    """Join the parts of an image set, the last of which is its test set."""
    x, test_rows = np.concatenate(images), len(images[-1])
    return Examples(
        x,
        np.concatenate(labels),
        scaling="pixels",
        task="classification",
        num_classes=classes,
        test_rows=test_rows,
        held_out=min(HELD_OUT_IMAGES, (len(x) - test_rows) // 5),
        val_split=HALF_TEST if halve_test else None,
        augment=augment,
    )


READERS: dict[str, Callable[[Path], Examples]] = {
    "digits": digits,
    "breast_cancer": breast_cancer,
    "adult": adult,
    "cod_rna": cod_rna,
    "covertype": covertype,
    "mnist": mnist,
    "fashion_mnist": partial(mnist, fashion=True),
    "cifar10": partial(cifar, classes=10),
    "cifar100": partial(cifar, classes=100),
    "svhn": svhn,
}
NAMES = tuple(READERS)


def canonical_name(text: str) -> str | None:
    """Return the set that ``text`` names in any spelling, such as ``"Fashion-MNIST"`` or ``"CIFAR-10"``."""
    key = text.lower().replace("-", "").replace("_", "")
    return next((name for name in NAMES if name.replace("_", "") == key), None)
