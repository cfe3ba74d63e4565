"""The monitor on Hugging Face's models, in both Trainers. The references feed `inputs_embeds` by hand."""

import re

import lightning as L
import pytest
import torch
import transformers
from monitoring import fit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch.utils.data import DataLoader, IterableDataset

from lipreg import ComplexityMonitor
from lipreg.functional import complexity
from lipreg.huggingface.monitor import MonitorCallback

IDS = torch.randint(1, 12, (8, 5), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(5) < torch.tensor([5, 3, 4, 2, 5, 5, 3, 4])[:, None]).long()
LABELS = IDS[:, 0] % 3
ROWS = [{"input_ids": ids, "attention_mask": mask, "labels": y} for ids, mask, y in zip(IDS, MASK, LABELS, strict=True)]
pytestmark = pytest.mark.filterwarnings("error:ComplexityMonitor (logs only|leaves out the Jacobian)")


def distilbert():
    torch.manual_seed(0)
    sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2, "max_position_embeddings": 8}
    config = transformers.DistilBertConfig(vocab_size=12, num_labels=3, initializer_range=0.5, **sizes)
    return transformers.DistilBertForSequenceClassification(config)


def gpt2():
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=2, bos_token_id=0, eos_token_id=0, **sizes))


def by_hand(model, ids=IDS, mask=MASK):
    def logits(vectors):
        return model(inputs_embeds=vectors, attention_mask=mask).logits

    vectors = model.eval().get_input_embeddings()(ids).detach()
    jacobian = torch.autograd.functional.jacobian(logits, vectors)
    terms = {"jacobian": jacobian.square().sum(), "lcnn": logits(vectors).square().sum()}
    return pytest.approx({name: term.item() / len(ids) for name, term in terms.items()}, rel=1e-4)


def terms(values, prefix="complexity/"):
    return {name: values[prefix + name] for name in ("jacobian", "lcnn")}


@pytest.mark.parametrize("labels", [{}, {"labels": IDS % 2}])
def test_complexity_of_a_language_model(labels):
    model, batch = gpt2(), transformers.BatchEncoding({"input_ids": IDS % 2, "attention_mask": MASK} | labels)
    assert terms(complexity(model, [batch]).totals, "") == by_hand(model, IDS % 2)


def test_the_blocks_are_measured_and_what_is_left_out_is_said_once():
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS % 2]
    runner = trainer(MonitorCallback(ComplexityMonitor()), model=gpt2(), data=rows)
    with pytest.warns(UserWarning, match="leaves out of the norms.*wpe.*Embedding.*LayerNorm") as caught:
        runner.train()
    assert sum("leaves out" in str(warning.message) for warning in caught) == 1
    weight, values = runner.model.transformer.h[0].mlp.c_fc.weight.T, entries(runner, "complexity/l2")[-1]
    for name, p in (("l1", 1), ("l2", 2)):
        true = torch.linalg.matrix_norm(weight, p).item()
        assert values[f"operator_norm_{name}/transformer.h.0.mlp.c_fc"] == pytest.approx(true, rel=1e-4)


def test_batches_of_different_lengths():
    model, parts = gpt2().eval(), [IDS[:3, :2] % 2, IDS[3:] % 2]
    short, long = (model(ids).logits.abs().sum(0) for ids in parts)
    long[:2] += short
    assert complexity(model, parts).totals["darc1"] == pytest.approx(long.max().item() / 8)


@pytest.mark.parametrize(
    "unpack",
    [
        None,
        lambda batch: batch,
        lambda batch: ({k: batch[k] for k in ("input_ids", "attention_mask")}, batch["labels"]),
    ],
)
def test_in_lightning(unpack):
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = distilbert()

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    data = DataLoader(
        ROWS, 4, collate_fn=lambda rows: transformers.BatchEncoding(torch.utils.data.default_collate(rows))
    )
    values = fit(module := Module(), ComplexityMonitor(unpack=unpack), data, max_epochs=1).last()
    assert terms(values) == by_hand(module.model)
    assert "complexity/margin" in values


def trainer(*callbacks, model=None, data=ROWS, **options):
    defaults = {"num_train_epochs": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01, "save_strategy": "no"}
    arguments = transformers.TrainingArguments("run", use_cpu=True, disable_tqdm=True, **defaults | options)
    return transformers.Trainer(
        model or distilbert(),
        arguments,
        train_dataset=data,
        eval_dataset=ROWS[:4],
        callbacks=list(callbacks),
    )


def entries(runner, tag):
    return [entry for entry in runner.state.log_history if tag in entry]


def test_the_values_reach_the_logs_and_tensorboard_and_change_nothing(tmp_path, capsys):
    options = {"eval_strategy": "epoch", "logging_strategy": "epoch"}
    (plain := trainer(**options)).train()
    (runner := trainer(MonitorCallback(ComplexityMonitor()), report_to="tensorboard", **options)).train()
    torch.testing.assert_close(runner.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert entries(runner, "loss") == entries(plain, "loss")
    assert "operator_norm" not in capsys.readouterr().out

    measured = entries(runner, "complexity/l2")
    assert [(entry["epoch"], entry["step"]) for entry in measured] == [(1, 2), (2, 4)]
    assert terms(measured[-1]) == by_hand(runner.model)
    head = torch.linalg.matrix_norm(runner.model.classifier.weight, 2).item()

    events = EventAccumulator(str(next(tmp_path.rglob("events.*")).parent)).Reload()
    assert events.Scalars("train/operator_norm_l2/classifier")[-1].value == pytest.approx(head, rel=1e-4)
    assert events.Images("train/complexity/norm_by_layer")
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0])
    drawn = {
        chart.title: [tag for tag in events.Tags()["scalars"] if re.match(chart.multiline.tag[0], tag)]
        for category in layout.category
        for chart in category.chart
    }
    assert all(drawn.values())
    assert {"train/loss", "eval/loss"} == set(drawn["Loss"])


def test_it_measures_at_evaluations_and_at_the_end():
    (runner := trainer(MonitorCallback(ComplexityMonitor()), eval_strategy="steps", eval_steps=3)).train()
    assert [entry["step"] for entry in entries(runner, "complexity/l2")] == [2, 3, 4]
    (runner := trainer(MonitorCallback(ComplexityMonitor(every_n_epochs=3)), max_steps=7)).train()
    assert [entry["step"] for entry in entries(runner, "complexity/l2")] == [2, 6, 7]


def test_evaluate_returns_the_totals_of_its_own_data():
    runner = trainer(MonitorCallback(ComplexityMonitor()))
    assert terms(runner.evaluate(), "eval_complexity/") == by_hand(runner.model, IDS[:4], MASK[:4])
    runner.training_step = lambda *args: 1 / 0
    with pytest.raises(ZeroDivisionError):
        runner.train()
    assert terms(runner.evaluate(), "eval_complexity/") == by_hand(runner.model, IDS[:4], MASK[:4])


def test_a_stream_is_measured_on_its_first_batch():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(ROWS)

    (runner := trainer(MonitorCallback(ComplexityMonitor()), data=Stream(), max_steps=2)).train()
    assert terms(entries(runner, "complexity/l2")[-1]) == by_hand(runner.model, IDS[:4], MASK[:4])
