// Elements that the sections of the inspect page share. Token text is only ever set as text.

const FULL_SHADE = [8, 81, 156];
const ARROW_STEPS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function formatToken(token) {
  const visible = token.replaceAll("\n", "↵").replaceAll("\t", "⇥");
  return visible.trim() ? visible : visible.replaceAll(" ", "␣") || "∅";
}

function quoteToken(token) {
  return `“${formatToken(token).trim()}”`;
}

function formatPercent(fraction, decimals = 1) {
  return `${(100 * fraction).toFixed(decimals)}%`;
}

// The shade follows the square root of the fraction, so that small values remain visible.
function computeShade(fraction) {
  return FULL_SHADE.map((channel) => Math.round(255 + (channel - 255) * Math.sqrt(fraction)));
}

function applyShade(element, fraction) {
  element.style.background = `rgb(${computeShade(fraction).join(" ")})`;
  element.style.color = fraction > 0.5 ? "#fff" : "#000";
}

function createBarRow(label, fraction) {
  const bar = createElement("div", { className: "bar" });
  bar.style.width = formatPercent(fraction);
  const value = createElement("span", {}, formatPercent(fraction));
  return createElement("div", { className: "bar-row" }, createElement("span", {}, label), bar, value);
}

// Makes one of `elements` the selected one, and the only stop of the Tab key among them.
function markSelected(elements, selected) {
  for (const element of elements) {
    element.ariaSelected = String(element === selected);
    element.tabIndex = element === selected ? 0 : -1;
  }
}

// Fills a table with a row for each layer and a column for each token. A cell is { text, fraction }.
function fillGrid(table, tokens, rows, onSelect) {
  const cells = rows.map((row) =>
    row.cells.map(({ text, fraction }) => {
      const cell = createElement("td", { role: "gridcell", tabIndex: -1 }, text);
      applyShade(cell, fraction);
      return cell;
    }),
  );
  cells[0][0].tabIndex = 0;

  function selectCell(row, column) {
    const cell = cells[row]?.[column];
    if (!cell) return;
    markSelected(table.querySelectorAll("td[tabindex='0']"), null);
    markSelected([cell], cell);
    cell.focus();
    onSelect(row, column);
  }

  const headings = ["layer", ...tokens.map(formatToken)].map((text) => createElement("th", { scope: "col" }, text));
  table.replaceChildren(
    createElement("tr", {}, ...headings),
    ...rows.map((row, index) => createElement("tr", {}, createElement("th", { scope: "row" }, row.label), ...cells[index])),
  );

  const locateCell = (cell) => [cell.parentElement.rowIndex - 1, cell.cellIndex - 1];
  table.onclick = ({ target }) => {
    if (target.matches("td")) selectCell(...locateCell(target));
  };
  table.onkeydown = (event) => {
    const step = event.key === "Enter" ? [0, 0] : ARROW_STEPS[event.key];
    if (!step) return;
    event.preventDefault();
    const [row, column] = locateCell(event.target);
    selectCell(row + step[0], column + step[1]);
  };
}
