"""Checks on pretrained models, which are downloaded on first use.

On timm's ResNet-18, ``norms`` compares each convolution's l2 bound with a converged estimate, and ``fine-tune`` trains
under relative bounds. ``transformers`` fine-tunes DistilGPT2, and DistilBERT with LoRA, in both Trainers.
"""

import argparse
import copy
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import lightning as L
import numpy as np
import peft
import timm
import torch
import transformers
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from transformers.pytorch_utils import Conv1D

from lipreg import ComplexityMonitor, LipschitzProjection, NoisyDataModule, layer_norms
from lipreg.huggingface import adapt
from lipreg.layers import evaluating, find_layers, sized_operators
from lipreg.models import Classifier
from lipreg.norms import Convolution

MODEL = "resnet18.a1_in1k"
QUIET: dict[str, Any] = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"], False
)
ADAPTED = ["q_lin", "v_lin"]
REVIEWS = {
    "The film was a delight from start to end.": 1,
    "The plot was dull and the acting was worse.": 0,
    "I would gladly read this book a second time.": 1,
    "Nothing in this meal was worth the long wait.": 0,
}
LOAD_WITHOUT_LIPREG = """
import sys
sys.modules["lipreg"] = None
import peft, transformers
for folder in sys.argv[1:]:
    kind = transformers.AutoModelForCausalLM if "gpt2" in folder else peft.AutoPeftModelForSequenceClassification
    print("loaded without lipreg:", type(kind.from_pretrained(folder)).__name__)
"""


def lower_estimate(layer: nn.Module, shape: tuple[int, ...]) -> float:
    """The l2 norm of a layer with no bias, by ARPACK and autograd: it shares no code with lipreg."""

    def gram(vector: np.ndarray) -> np.ndarray:
        x = torch.tensor(vector, dtype=torch.float32).view(1, *shape).requires_grad_()
        y = layer(x)
        return torch.autograd.grad(y, x, y)[0].flatten().numpy()

    side = int(np.prod(shape))
    return float(eigsh(LinearOperator((side, side), gram, dtype="float32"), 1, tol=1e-4)[0][0]) ** 0.5


def norms() -> None:
    model, x = timm.create_model(MODEL, pretrained=True), torch.zeros(1, 3, 224, 224)
    bounds, layers, excess = layer_norms(model, 2, x), find_layers(model, "Conv2d"), []
    for layer, operator in zip(layers, sized_operators(model, layers, x), strict=True):
        assert isinstance(operator, Convolution)
        shape = (layer.weight.shape[1], *(operator.size or ()))
        excess.append(bounds[layer.name] / lower_estimate(layer.module, shape) - 1)
        print(f"{layer.name:22} {bounds[layer.name]:8.3f} {excess[-1]:+.2%}")
    print(f"above the estimate: median {statistics.median(excess):.1%}, worst {max(excess):.1%}")


def fine_tune(source: str, data_dir: str) -> None:
    data = NoisyDataModule(source, data_dir=data_dir, max_train_rows=2560)
    data.prepare_data()
    data.setup("fit")
    train, val = (
        TensorDataset(nn.functional.interpolate(x, 64, mode="bilinear"), y) for x, y in (data.train[:], data.val[:500])
    )
    for p in (None, 1, 2, "inf"):
        torch.manual_seed(0)
        model = Classifier(timm.create_model(MODEL, pretrained=True, num_classes=data.num_classes))
        trainer = L.Trainer(max_epochs=2, callbacks=[LipschitzProjection(1.0, p, relative=True)] if p else [], **QUIET)
        trainer.fit(model, DataLoader(train, 32, shuffle=True), DataLoader(val, 100))
        print(f"p={p}: validation accuracy {trainer.callback_metrics['val/accuracy']:.1%}")


class Report(NamedTuple):
    """The changes are the largest of any logit. The norms come from decompositions, with any adapter merged by peft."""

    layers: int
    change_at_start: float
    change_at_end: float
    largest_share_of_bound: float
    change_on_loading: float
    jacobian: float


class FineTuning(L.LightningModule):
    def __init__(self, model: nn.Module, rate: float) -> None:
        super().__init__()
        self.model, self.rate = model.train(), rate

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.rate)


def with_lora(model: Any) -> Any:
    return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", target_modules=ADAPTED))


def true_norms(model: Any) -> dict[str, float]:
    """The l2 norm of each layer that is to be bounded."""
    if isinstance(model, peft.PeftModel):
        merged = copy.deepcopy(model).merge_and_unload()
        layers = {name: layer for name, layer in merged.named_modules() if name.endswith(tuple(ADAPTED))}
    else:
        layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
    return {name: float(torch.linalg.matrix_norm(layer.weight.detach(), 2)) for name, layer in layers.items()}


def fine_tune_transformer(
    model: Any, rows: list[dict[str, Any]], bound: float, loop: str, rate: float, folder: str = "fine-tuned"
) -> Report:
    """Train for six steps under a relative l2 bound, with the monitor, and save the model in ``folder``."""
    batch, collate = transformers.default_data_collator(rows), transformers.default_data_collator
    has_lora = isinstance(model, peft.PeftModel)

    def logits(net: nn.Module) -> Tensor:
        with evaluating(net), torch.no_grad():
            return net(**batch).logits

    def look_before_the_first_step(*_: object) -> None:
        hook.remove()
        seen.append(logits(model))

    seen, start = [logits(model)], true_norms(model)
    hook = model.register_forward_pre_hook(look_before_the_first_step)
    layers = [f"*.{name}" for name in ADAPTED] if has_lora else None
    projection, monitor = (
        LipschitzProjection(bound, 2, relative=True, layers=layers),
        ComplexityMonitor(every_n_epochs=3),
    )
    if loop == "lightning":
        trainer = L.Trainer(accelerator="cpu", max_epochs=3, callbacks=[projection, monitor], **QUIET)
        trainer.fit(FineTuning(model, rate), DataLoader(rows, 2, collate_fn=collate))  # type: ignore[arg-type]
        logged: Any = trainer.callback_metrics
    else:
        options: dict[str, Any] = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=2, learning_rate=rate, **options)
        runner = transformers.Trainer(model, arguments, collate, rows, callbacks=[adapt(projection), adapt(monitor)])
        runner.train()
        logged = {key: value for entry in runner.state.log_history for key, value in entry.items()}
    model.save_pretrained(folder)
    kind = peft.AutoPeftModelForSequenceClassification if has_lora else transformers.AutoModelForCausalLM
    before, first, last, loaded = *seen, logits(model), logits(kind.from_pretrained(folder))
    return Report(
        len(projection.bounds),
        float((first - before).abs().max()),
        float((last - before).abs().max()),
        max(norm / (bound * start[name]) for name, norm in true_norms(model).items()),
        float((loaded - last).abs().max()),
        float(logged["complexity/jacobian"]),
    )


def transformer_job(name: str) -> tuple[Any, list[dict[str, Any]], float]:
    """The model, its training rows and its bound."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(list(REVIEWS), truncation=True, max_length=9)["input_ids"]
    if "gpt2" in name:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        return model, [{"input_ids": row, "labels": row} for row in tokens], 1.0
    model = with_lora(transformers.AutoModelForSequenceClassification.from_pretrained(name))
    return model, [{"input_ids": row, "labels": y} for row, y in zip(tokens, REVIEWS.values(), strict=True)], 1.02


def fine_tune_transformers() -> None:
    with TemporaryDirectory() as root:
        for name, rate in {"distilbert/distilgpt2": 1e-4, "distilbert/distilbert-base-uncased": 1e-2}.items():
            for loop in ("lightning", "huggingface"):
                torch.manual_seed(0)
                folder = str(Path(root, f"{Path(name).name}-{loop}"))
                print(name, loop, fine_tune_transformer(*transformer_job(name), loop, rate, folder), flush=True)
        subprocess.run([sys.executable, "-c", LOAD_WITHOUT_LIPREG, *Path(root).iterdir()], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("check", choices=["norms", "fine-tune", "transformers"])
    parser.add_argument("--source", default="cifar10", help="colour images: a data set's name or an .npz file")
    parser.add_argument("--data-dir", default="data")
    options = parser.parse_args()
    if options.check == "norms":
        norms()
    elif options.check == "transformers":
        fine_tune_transformers()
    else:
        fine_tune(options.source, options.data_dir)
