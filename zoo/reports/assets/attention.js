// The attention section: the weights from one token, in one layer and head, shown on the tokens themselves.

const LISTED_KEY_COUNT = 5;
const MIN_LABELED_WEIGHT = 0.005;
const ALL_HEADS = "mean";

// Reverses _encode_weights in trace_report.py.
async function decodeWeights(encoded) {
  const compressed = Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));
  const stream = new Response(compressed).body.pipeThrough(new DecompressionStream("gzip"));
  const codes = new Uint8Array(await new Response(stream).arrayBuffer());
  return Float32Array.from(codes, (code) => (code / 255) ** 2);
}

function drawWeights(canvas, rows) {
  canvas.width = rows[0].length;
  canvas.height = rows.length;
  const pixels = rows.flatMap((row) => [...row].flatMap((weight) => [...computeShade(weight), 255]));
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(pixels), canvas.width), 0, 0);
}

function rankKeys(weights) {
  return [...weights.keys()].sort((first, second) => weights[second] - weights[first]);
}

class AttentionView {
  layerSelect = document.getElementById("layer");
  headSelect = document.getElementById("head");
  queryList = document.getElementById("queries");
  matrix = document.getElementById("matrix");
  selectedQueries = {}; // The selected token's index in each sequence.

  constructor() {
    this.layerSelect.onchange = () => this.loadLayer();
    this.headSelect.onchange = () => this.render();
    this.queryList.onclick = ({ target }) => {
      const token = target.closest(".token");
      if (token) this.selectQuery([...this.queryList.children].indexOf(token));
    };
    this.queryList.onkeydown = (event) => {
      const indices = { ArrowLeft: this.query - 1, ArrowRight: this.query + 1, Home: 0, End: this.queries.length - 1 };
      if (!(event.key in indices)) return;
      event.preventDefault();
      this.selectQuery(indices[event.key]);
    };
    this.matrix.onclick = ({ offsetY }) => {
      this.selectQuery(Math.floor((offsetY / this.matrix.clientHeight) * this.queries.length));
    };
  }

  get queries() {
    return this.model.sequences[this.layer.queries];
  }

  get keys() {
    return this.model.sequences[this.layer.keys];
  }

  get query() {
    return this.selectedQueries[this.layer.queries] ?? this.queries.length - 1;
  }

  showModel(model) {
    const hasAttention = model.attention.length > 0;
    document.getElementById("no-attention").hidden = hasAttention;
    document.getElementById("attention-view").hidden = !hasAttention;
    if (!hasAttention) return;
    const index = Math.min(Math.max(this.layerSelect.selectedIndex, 0), model.attention.length - 1);
    this.requestedModel = model;
    this.layerSelect.replaceChildren(
      ...model.attention.map((layer) => createElement("option", { title: layer.address }, layer.label)),
    );
    this.layerSelect.selectedIndex = index;
    this.loadLayer();
  }

  async loadLayer() {
    const getRequestedLayer = () => this.requestedModel.attention[this.layerSelect.selectedIndex];
    const layer = getRequestedLayer();
    const weights = await decodeWeights(layer.weights);
    if (layer !== getRequestedLayer()) return; // Another layer was selected in the meantime.
    Object.assign(this, { model: this.requestedModel, layer, weights });

    const previousHead = this.headSelect.value;
    const heads = Array.from({ length: layer.headCount }, (_, head) => new Option(head, head));
    this.headSelect.replaceChildren(new Option("mean of all", ALL_HEADS), ...heads);
    this.headSelect.value = previousHead;
    if (!this.headSelect.value) this.headSelect.value = ALL_HEADS;

    this.queryList.replaceChildren(...this.createTokens(this.queries, { role: "option" }));
    document.getElementById("source").replaceChildren(...this.createTokens(this.keys));
    document.getElementById("source-view").hidden = layer.keys === layer.queries;
    document.getElementById("attention").dataset.address = layer.address;
    this.render();
  }

  createTokens(tokens, properties = {}) {
    return tokens.map((token) =>
      createElement("span", { className: "token", ...properties }, formatToken(token).trim(), createElement("small")),
    );
  }

  selectQuery(index) {
    if (index < 0 || index >= this.queries.length) return;
    this.selectedQueries[this.layer.queries] = index;
    this.renderQuery();
    this.queryList.children[index].focus({ preventScroll: true });
  }

  getWeights(head, query) {
    const keyCount = this.keys.length;
    if (head !== ALL_HEADS) {
      const start = (Number(head) * this.queries.length + query) * keyCount;
      return this.weights.subarray(start, start + keyCount);
    }
    const mean = new Float32Array(keyCount);
    for (let index = 0; index < this.layer.headCount; index++) {
      this.getWeights(index, query).forEach((weight, key) => (mean[key] += weight / this.layer.headCount));
    }
    return mean;
  }

  render() {
    drawWeights(this.matrix, this.queries.map((_, query) => this.getWeights(this.headSelect.value, query)));
    this.renderQuery();
  }

  renderQuery() {
    const weights = this.getWeights(this.headSelect.value, this.query);
    const keyList = this.layer.keys === this.layer.queries ? this.queryList : document.getElementById("source");
    markSelected(this.queryList.children, this.queryList.children[this.query]);
    [...keyList.children].forEach((token, key) => {
      applyShade(token, weights[key]);
      token.lastChild.textContent = weights[key] >= MIN_LABELED_WEIGHT ? formatPercent(weights[key], 0) : "";
    });

    const token = quoteToken(this.queries[this.query]);
    const topKeys = rankKeys(weights).slice(0, LISTED_KEY_COUNT).filter((key) => weights[key] > 0);
    const bars = topKeys.map((key) => createBarRow(`${key}: ${formatToken(this.keys[key]).trim()}`, weights[key]));
    document.getElementById("weights-title").textContent = `${token} attends most to`;
    document.getElementById("weights").replaceChildren(...bars);
    document.getElementById("heads-title").textContent = `${token} in each head of this layer`;
    const headRows = Array.from({ length: this.layer.headCount }, (_, head) => this.createHeadRow(head));
    document.getElementById("heads").replaceChildren(...headRows);
  }

  createHeadRow(head) {
    const weights = this.getWeights(head, this.query);
    const [topKey] = rankKeys(weights);
    const strip = createElement("canvas");
    drawWeights(strip, [weights]);
    const selectHead = () => {
      this.headSelect.value = head;
      this.render();
      document.getElementById("heads").children[head].focus();
    };
    return createElement(
      "button",
      { type: "button", ariaPressed: String(this.headSelect.value === String(head)), onclick: selectHead },
      createElement("span", {}, `head ${head}`),
      strip,
      createElement("span", {}, `${formatPercent(weights[topKey], 0)} ${formatToken(this.keys[topKey]).trim()}`),
    );
  }
}
