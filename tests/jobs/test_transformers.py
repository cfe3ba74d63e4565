"""The pretrained check's own jobs, on tiny random models."""

import pytest
import torch
import transformers
from training import assert_identical

from benchmarks.pretrained import fine_tune_transformer, with_lora
from lipreg import ComplexityMonitor, LipschitzProjection, SpectralNormalization
from lipreg.huggingface import adapt

TOKENS = [[1, 5, 2, 7, 3], [4, 4, 9, 1, 8], [6, 2, 2, 3, 9], [7, 1, 8, 5, 5]]


def gpt2():
    config = transformers.GPT2Config(vocab_size=10, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("base")
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    return model, [{"input_ids": row, "labels": row} for row in TOKENS], 1.0


def distilbert_with_lora():
    config = transformers.DistilBertConfig(vocab_size=10, dim=8, hidden_dim=8, n_layers=1, n_heads=2)
    transformers.DistilBertForSequenceClassification(config).save_pretrained("base")
    model = with_lora(transformers.AutoModelForSequenceClassification.from_pretrained("base"))
    return model, [{"input_ids": row, "labels": row[0] % 2} for row in TOKENS], 1.02


@pytest.mark.filterwarnings("error:ComplexityMonitor (logs only|leaves out the Jacobian)")
@pytest.mark.parametrize("loop", ["lightning", "huggingface"])
@pytest.mark.parametrize(("job", "layers"), [(gpt2, 5), (distilbert_with_lora, 2)])
def test_fine_tuning_under_a_relative_bound(job, layers, loop):
    report = fine_tune_transformer(*job(), loop=loop, rate=0.05)
    assert report.layers == layers
    assert report.change_at_start < 1e-6 < report.change_at_end
    assert 0.97 < report.largest_share_of_bound < 1.01
    assert report.change_on_loading < 1e-6
    assert report.jacobian > 0


def test_saving_and_resuming_do_not_change_how_an_adapter_trains():
    def train(resume=None, **options):
        torch.manual_seed(0)
        model, rows, bound = distilbert_with_lora()
        options |= {"use_cpu": True, "per_device_train_batch_size": 2, "learning_rate": 0.05}
        callbacks = [adapt(LipschitzProjection(bound, 2, relative=True))]
        arguments = transformers.TrainingArguments("run", **options)
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks).train(resume)
        return model

    assert_identical(train(save_steps=1), whole := train(save_strategy="no"))
    assert_identical(train("run/checkpoint-2", save_strategy="no"), whole)


def test_the_monitor_logs_the_bounds_and_the_settled_norms():
    model, rows, _ = gpt2()
    arguments = transformers.TrainingArguments("run", use_cpu=True, max_steps=2, learning_rate=0.1, save_strategy="no")
    callbacks = [adapt(ComplexityMonitor()), adapt(SpectralNormalization(scale=2, iterations=1))]
    (trainer := transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)).train()
    logged = {key: value for entry in trainer.state.log_history for key, value in entry.items()}
    assert logged["bound_l2/lm_head"] == 2
    assert logged["operator_norm_l2/lm_head"] == pytest.approx(2, rel=0.01)
