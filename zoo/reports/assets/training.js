// Draws the charts of a training report with Plotly. curves.py defines the data.

const { charts, styles } = JSON.parse(document.getElementById("data").textContent);
const containers = document.querySelectorAll(".chart");
const legendButtons = [...document.querySelectorAll("#legend button")];
const MAX_SERIES_WITH_BANDS = 6;
const MAX_POINTS_WITH_MARKERS = 20;

// Plotly interprets some HTML tags in labels.
function escapeMarkup(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function createBandTrace(line, style) {
  return {
    x: [...line.x, ...line.x.toReversed()],
    y: [...line.max, ...line.min.toReversed()],
    mode: "none",
    fill: "toself",
    fillcolor: `${style.color}26`,
    hoverinfo: "skip",
  };
}

function createLineTrace(line, style, chart) {
  const name = escapeMarkup(style.name);
  return {
    x: line.x,
    y: line.mean,
    mode: line.x.length <= MAX_POINTS_WITH_MARKERS ? "lines+markers" : "lines",
    line: { color: style.color, dash: style.dash, width: 2 },
    marker: { symbol: style.symbol, size: 6 },
    text: line.x.map(() => name),
    hovertemplate: `%{text}<br>${chart.xLabel}: %{x:,.4~r}<br>${chart.yLabel}: %{y:.4g}<extra></extra>`,
  };
}

function createAxis(title, isLogarithmic, range) {
  return {
    title: { text: title },
    type: isLogarithmic ? "log" : "linear",
    range,
    exponentformat: "e",
    fixedrange: true,
    automargin: true,
    zeroline: false,
  };
}

function drawChart(chart, container, visibleIndices) {
  const bandIndices = visibleIndices.length <= MAX_SERIES_WITH_BANDS ? visibleIndices : [];
  const traces = [
    ...bandIndices.map((index) => createBandTrace(chart.lines[index], styles[index])),
    ...visibleIndices.map((index) => createLineTrace(chart.lines[index], styles[index], chart)),
  ];
  const showsAll = visibleIndices.length === styles.length;
  const layout = {
    xaxis: createAxis(chart.xLabel, chart.logAxis === "x"),
    yaxis: createAxis(chart.yLabel, chart.logAxis === "y", showsAll ? chart.yRange : undefined),
    margin: { l: 50, r: 10, t: 10, b: 45 },
    hovermode: "closest",
    hoverdistance: 60,
    dragmode: false,
    showlegend: false,
  };
  if (chart.xLabel === "layer") {
    layout.xaxis.dtick = Math.ceil(Math.max(...chart.lines.map((line) => line.x.length)) / 12);
  }
  if (chart.logAxis === "x") {
    layout.xaxis.tickvals = [...new Set(chart.lines.flatMap((line) => line.x))];
  }
  Plotly.react(container, traces, layout, { displayModeBar: false, responsive: true });
}

function drawCharts() {
  const allIndices = [...styles.keys()];
  const selectedIndices = allIndices.filter((index) => legendButtons[index].ariaPressed === "true");
  const visibleIndices = selectedIndices.length ? selectedIndices : allIndices;
  charts.forEach((chart, index) => drawChart(chart, containers[index], visibleIndices));
}

for (const button of legendButtons) {
  button.addEventListener("click", () => {
    button.ariaPressed = String(button.ariaPressed !== "true");
    drawCharts();
  });
}
drawCharts();
