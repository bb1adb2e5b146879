// Fills the inspect page from the data that trace_report.py embeds in it.

const { models, divergence } = JSON.parse(document.getElementById("data").textContent);
const attentionView = new AttentionView();

function createPredictionList(model, layer, position) {
  const token = quoteToken(model.sequences.text[position]);
  const prefix = models.length > 1 ? `${model.name}, layer` : "Layer";
  const title = createElement("h3", {}, `${prefix} ${layer}, after ${token}`);
  const bars = model.lens[layer][position].map(([text, probability]) => createBarRow(formatToken(text), probability));
  return createElement("div", {}, title, ...bars);
}

function showModel(model) {
  attentionView.showModel(model);
  const details = document.querySelector("#lens .details");
  const rows = model.lens.map((positions, layer) => ({
    label: String(layer),
    cells: positions.map(([[text, probability]]) => ({ text: formatToken(text), fraction: probability })),
  }));
  details.replaceChildren();
  fillGrid(document.querySelector("#lens table"), model.sequences.text, rows, (layer, position) => {
    details.replaceChildren(createPredictionList(model, layer, position));
  });
}

function showDivergence() {
  const details = document.querySelector("#divergence .details");
  const maxDivergence = Math.max(1e-3, ...divergence.map((row) => Math.max(...row.values)));
  const rows = divergence.map(({ label, values }) => ({
    label,
    cells: values.map((value) => ({ text: value.toFixed(maxDivergence < 0.1 ? 4 : 2), fraction: value / maxDivergence })),
  }));
  fillGrid(document.querySelector("#divergence table"), models[0].sequences.text, rows, (row, position) => {
    const { layers } = divergence[row];
    details.replaceChildren(...models.map((model, index) => createPredictionList(model, layers[index], position)));
  });
  document.getElementById("model").onchange = ({ target }) => showModel(models[target.selectedIndex]);
}

if (divergence.length) showDivergence();
showModel(models[0]);
