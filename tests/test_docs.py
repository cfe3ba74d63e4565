"""Run the code in the README and the docs.

A page's `python` and `sh` blocks run in order, in one folder. A block that starts with `# fragment` is only compiled,
and `console` blocks are for commands that install or take long.
"""

import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem)
def test_the_code_on_a_page_runs(page, monkeypatch):
    script = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("MPLBACKEND", "agg")
    for language, code in blocks(page):
        compiled = compile(code, f"{page.name} (a code block)", "exec") if language == "python" else None
        if code.startswith("# fragment"):
            continue
        if compiled:
            exec(compiled, vars(script))
        else:
            result = subprocess.run(["sh", "-ec", code], capture_output=True, text=True)
            assert result.returncode == 0, result.stderr


def test_the_readme_example_trains_and_its_checkpoint_loads_without_lipreg():
    model, training = (code for language, code in blocks(ROOT / "README.md") if language == "python")
    assert "lipreg" not in model
    namespace = {}
    exec(model + training, namespace)
    assert namespace["trainer"].callback_metrics["val/accuracy"] > 0.7
    reader = (
        "import sys; sys.modules['lipreg'] = None\n"
        f"{model}\n"
        "net = Model.load_from_checkpoint(sys.argv[1], weights_only=True).net\n"
        "print(max(w.abs().sum(1).max().item() for w in net.parameters() if w.ndim == 2))"
    )
    path = namespace["trainer"].checkpoint_callback.best_model_path
    result = subprocess.run([sys.executable, "-c", reader, path], capture_output=True, text=True)
    assert float(result.stdout) == pytest.approx(6), result.stderr
