import math
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.gains import __main__ as gains
from benchmarks.gains import transformers
from benchmarks.gains.search import TUNING_SEED, Search
from lipreg.study import Results


def test_each_comparison_runs_and_records_its_runs(monkeypatch, capsys):
    monkeypatch.setattr(Results, "write", lambda self: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    monkeypatch.setattr(transformers, "text", lambda: (5, *torch.randint(5, (3, 4, transformers.CONTEXT + 1))))
    np.savez("made-up.npz", x=np.random.default_rng(0).integers(256, size=(20, 3, 3), dtype="u1"), y=np.arange(20) % 2)
    gains.main(["--quick", "--source", "made-up.npz", "--workers", "1", "--record", "recorded"])
    assert {file.stem for file in Path("recorded").iterdir()} == {f"gains-{name}" for name in gains.COLUMNS}
    assert capsys.readouterr().out.count("|---|") > 4


def test_a_search_chooses_on_a_seed_of_its_own_and_resumes():
    seeds = []

    def train(method, lr, decay):
        seeds.append(torch.initial_seed())
        return {"val_loss": math.nan if decay == 0 else abs(decay - lr), "test_loss": -decay}

    search = Search(train, {"A": [{"lr": lr, "decay": decay} for lr in (1, 2) for decay in range(4)]}, "val_loss", "lr")
    runs = search.run(Path("trials.csv"))
    assert runs[runs["selected"]][["lr", "decay"]].to_numpy().tolist() == [[1, 1]] * 3 + [[2, 2]] * 3
    assert seeds == [*[TUNING_SEED] * 4, 0, 1, 2] * 2
    pd.testing.assert_frame_equal(search.run(Path("trials.csv")), runs, check_dtype=False)
    assert len(seeds) == 14
