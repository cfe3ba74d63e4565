"""``report.html``, which holds its own figures, and the same figures as PDF files."""

import base64
import io
import json
from collections.abc import Iterator

import jinja2
import matplotlib.style

from lipreg.files import write_whole
from lipreg.study.report.figures import STYLE, Plate, plates
from lipreg.study.tables import Tables


def write_page(results: Tables) -> None:
    template = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True).get_template(
        "page.html"
    )
    settings = {key: value for key, value in results.manifest["settings"].items() if key != "methods"}
    page = template.render(
        results=results,
        table=results.table(),
        figures=list(_save_figures(results)),
        settings={key: _as_text(value) for key, value in {**settings, **results.manifest["about"]}.items() if value},
    )
    write_whole(results.path / "report.html", page)


def _save_figures(results: Tables) -> Iterator[tuple[Plate, str]]:
    """Write each figure as a PDF file, and yield it with its SVG in base64."""
    folder = results.path / "figures"
    folder.mkdir(exist_ok=True)
    with matplotlib.style.context(["default", STYLE]):
        for plate in plates(results):
            plate.figure.savefig(pdf := io.BytesIO(), format="pdf")
            write_whole(folder / f"{plate.name}.pdf", pdf.getvalue())
            plate.figure.set_layout_engine("none")  # laying out takes longer than drawing, and is done
            plate.figure.savefig(svg := io.BytesIO(), format="svg")
            yield plate, base64.b64encode(svg.getvalue()).decode()


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
