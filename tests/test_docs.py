"""Run the code in the README and the docs.

A page's `python` and `sh` blocks run in order, in one folder. A block that starts with `# fragment` is only compiled,
and `bash` blocks, which are for commands that install or take long, are only parsed.
"""

import argparse
import html
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

from lipreg.cli.parser import build_parser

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


def test_the_first_run_trains_and_its_checkpoint_loads_without_lipreg():
    model, training, _ = (code for _, code in blocks(ROOT / "docs/install.md"))
    assert "lipreg" not in model
    namespace = {}
    exec(model + training, namespace)
    assert namespace["trainer"].callback_metrics["val/accuracy"] > 0.7
    reader = (
        "import sys; sys.modules['lipreg'] = None\n"
        f"{model}\n"
        "net = Model.load_from_checkpoint(sys.argv[1], weights_only=True).net\n"
        "print(max(torch.linalg.matrix_norm(w, 2).item() for w in net.parameters() if w.ndim == 2))"
    )
    path = namespace["trainer"].checkpoint_callback.best_model_path
    result = subprocess.run([sys.executable, "-c", reader, path], capture_output=True, text=True)
    assert float(result.stdout) == pytest.approx(2, rel=0.01), result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_that_are_not_run_exist(page):
    text = page.read_text()
    assert set(re.findall(r"^```(\w+)", text, re.MULTILINE)) <= {"python", "sh", "bash", "text", "yaml"}
    for block in re.findall(r"^```bash\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        for line in block.replace("\\\n", "").splitlines():
            match shlex.split(line, comments=True):
                case ["lipreg", "fit", "--config", file, *_]:
                    assert not file.startswith("configs/") or (ROOT / file).exists()
                case ["lipreg", *arguments]:
                    build_parser().parse_args(arguments)
                case ["python", "-m", module, *_]:
                    assert importlib.util.find_spec(module)
                case ["make", target]:
                    assert f"\n{target}:" in (ROOT / "Makefile").read_text()
                case [program, *_]:
                    assert program in ("pip", "tensorboard")


def test_every_option_is_on_the_commands_page():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    options = {
        option for parser in commands.choices.values() for option in re.findall(r"--[\w-]+", parser.format_usage())
    }
    assert len(options) > 20
    assert options <= set(re.findall(r"--[\w-]+", (ROOT / "docs/commands.md").read_text()))


def test_the_api_reference_shows_examples_as_code_and_no_private_names():
    shutil.copytree(ROOT / "docs", "docs")
    shutil.copy(ROOT / "mkdocs.yml", ".")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-m", "zensical", "build", "--strict"], check=True, env=environment)
    pages = "".join(page.read_text() for page in Path("site/api").glob("*.html"))
    assert "<blockquote" not in pages
    assert "&gt;&gt;&gt;" not in re.sub(r"<pre>.*?</pre>", "", pages, flags=re.DOTALL)
    assert pages.count("Examples:") == len(re.findall(r"Examples:.{0,80}?<pre>", pages, re.DOTALL)) >= 24
    assert not re.findall(r'<h\d id="[^"]*\._', pages)
    signatures = re.findall(r'<div class="doc-signature.*?</div>', pages, re.DOTALL)
    assert len(signatures) > 50
    assert not re.findall(r"=(?:lambda|_|[A-Z_]{2,})", html.unescape(re.sub("<.*?>", "", "".join(signatures))))
