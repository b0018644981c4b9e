"""One HTML page that needs no network and no other file.

It is made to be shared, so it is built only from the tables that hold scores and prompts. No reply
reaches it. Figures travel as escaped JSON, and a content security policy forbids every request.
"""

import json

import jinja2
from plotly.offline import get_plotlyjs

from ..result import Study
from . import text
from .evidence import why_missing
from .figures import EXHIBITS, Exhibit
from .tables import tables
from .verdicts import claims


def render(study: Study) -> str:
    """The report of either kind of study, as the text of an HTML page. Write it as UTF-8.

    Examples:
        >>> Path("report.html").write_text(render(study), encoding="utf-8")  # doctest: +SKIP
    """
    verdicts = claims(study)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("refusal_subspace.study.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["public"] = text.public
    return environment.get_template("page.html.jinja").render(
        study=study,
        facts=study.facts,
        text=text,
        claims=verdicts.to_dict("records"),
        tally=verdicts["verdict"].value_counts().to_dict(),
        tables=tables(study),
        chapters={
            title: [(exhibit, *_drawn(exhibit, study)) for exhibit in exhibits]
            for title, exhibits in EXHIBITS[study.kind].items()
        },
        plotly=get_plotlyjs(),
    )


def _drawn(exhibit: Exhibit, study: Study) -> tuple[list[dict], str]:
    """An exhibit's figures as JSON values, or why there are none."""
    if exhibit.table not in study.tables:
        return [], why_missing(study, exhibit.table)
    if study.tables[exhibit.table].empty:
        return [], f"The {exhibit.table} table has no rows."
    return [json.loads(figure.to_json()) for figure in exhibit.draw(study)], ""
