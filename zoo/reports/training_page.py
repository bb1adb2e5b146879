"""The page that `zoo report` and `zoo ablate` share: a finding, the setup, a table, charts and samples."""

from markupsafe import Markup

from zoo.errors import import_optional
from zoo.reports.curves import Series, create_charts
from zoo.reports.pages import render_page
from zoo.reports.tables import Row, format_cells

# Eight colors that stay distinct with common color blindness. Further series repeat them with another line style.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#222222", "#e69f00", "#56b4e9", "#882255")
LINE_STYLES = (
    {"dash": "solid", "dashArray": "none", "symbol": "circle"},
    {"dash": "dot", "dashArray": "2 3", "symbol": "square-open"},
    {"dash": "dash", "dashArray": "7 4", "symbol": "diamond"},
    {"dash": "dashdot", "dashArray": "7 3 2 3", "symbol": "x"},
)


def render_training_page(
    finding: str, setup: dict[str, str], rows: list[Row], note: str, series: list[Series], unit: str
) -> str:
    """Return the HTML. `rows` and `series` have one entry for each arm or run, and a row starts with its name."""
    styles = [
        {"name": entry.name, "color": COLORS[index % len(COLORS)]}
        | LINE_STYLES[index // len(COLORS) % len(LINE_STYLES)]
        for index, entry in enumerate(series)
    ]
    return render_page(
        "training.html",
        finding=finding,
        setup=setup,
        table=format_cells(rows),
        note=note,
        series=series,
        styles=styles,
        charts=create_charts(series, unit),
        plotly_source=Markup(import_optional("plotly.offline", "reports").get_plotlyjs()),
    )
