// The popover that shows a token's probability and its alternatives.

import { createElement } from "./dom.js";
import { formatProbability, formatToken } from "./wording.js";

const MARGIN_PIXELS = 8;
const popover = document.getElementById("token-popover");
let anchorElement = null;

popover.addEventListener("beforetoggle", (event) => {
  if (event.newState === "closed") anchorElement?.setAttribute("aria-expanded", "false");
});

/**
 * Open the popover next to `anchor`, the element that shows `tokens`.
 * `onChoose(token, alternative)` is called if the user picks an alternative, and `hint` says what that does.
 */
export function showTokenPopover(anchor, tokens, hint, onChoose) {
  hideTokenPopover();
  const sections = tokens.flatMap((token) => createTokenSection(token, onChoose));
  popover.replaceChildren(...sections, createElement("p", { className: "hint" }, hint));
  anchorElement = anchor;
  anchor.setAttribute("aria-expanded", "true");
  popover.showPopover();
  positionPopover(anchor.getBoundingClientRect());
  popover.querySelector("[aria-current]").focus();
}

/** Close the popover if it is open. */
export function hideTokenPopover() {
  popover.togglePopover(false);
}

function createTokenSection(token, onChoose) {
  const isListed = token.alternatives.some((alternative) => alternative.id === token.id);
  const buttons = [...token.alternatives, ...(isListed ? [] : [token])].map((alternative) => {
    const button = createElement(
      "button",
      { className: "alternative", onclick: () => onChoose(token, alternative) },
      createElement("code", {}, formatToken(alternative.text)),
      createElement("span", {}, formatProbability(alternative.logprob)),
    );
    button.style.setProperty("--bar-width", `${(100 * Math.exp(alternative.logprob)).toFixed(1)}%`);
    if (alternative.id === token.id) button.setAttribute("aria-current", "true");
    return button;
  });
  const heading = `“${formatToken(token.text)}” had probability ${formatProbability(token.logprob)}`;
  return [createElement("h2", {}, heading), ...buttons];
}

/** Put the popover below `anchorRect`, or above it if it does not fit, and keep it inside the viewport. */
function positionPopover(anchorRect) {
  const { width, height } = popover.getBoundingClientRect();
  const fitsBelow = anchorRect.bottom + height + 2 * MARGIN_PIXELS <= innerHeight;
  const top = fitsBelow ? anchorRect.bottom + MARGIN_PIXELS : anchorRect.top - height - MARGIN_PIXELS;
  const left = Math.min(anchorRect.left, innerWidth - width - MARGIN_PIXELS);
  popover.style.top = `${Math.max(top, MARGIN_PIXELS)}px`;
  popover.style.left = `${Math.max(left, MARGIN_PIXELS)}px`;
}
