// Renders one pane's transcript, and follows an answer while it is generated.

import { createElement } from "./dom.js";
import { showTokenPopover } from "./token_popover.js";
import { describeFinishReason, formatProbability } from "./wording.js";

const FOLLOW_THRESHOLD_PIXELS = 40;
const MAX_SHADE = 0.55;
const LOGPROB_PER_SHADE = -14;

export class TranscriptView {
  #container;
  #callbacks;
  #entries = [];
  #answerElements = new Map();
  #scheduledAnswers = new Set();

  /** `callbacks` has `onChooseToken(answer, token, alternative)`, `onSendResults(answer)` and `onEdit()`. */
  constructor(container, callbacks) {
    this.#container = container;
    this.#callbacks = callbacks;
    container.addEventListener("keydown", moveTokenFocus);
  }

  /** Show `entries`, scrolled to their end. */
  render(entries) {
    this.#entries = entries;
    this.#answerElements.clear();
    const elements = entries.map((entry) => (entry.role === "assistant" ? this.#createAnswer(entry) : createMessage(entry)));
    this.#container.replaceChildren(...elements);
    this.#container.scrollTop = this.#container.scrollHeight;
  }

  /** Show what was added to `answer`, in the next frame, so that a fast stream causes one layout per frame. */
  updateAnswer(answer) {
    if (this.#scheduledAnswers.has(answer)) return;
    this.#scheduledAnswers.add(answer);
    requestAnimationFrame(() => {
      this.#scheduledAnswers.delete(answer);
      this.#followAnswer(answer);
    });
  }

  /** Bring the elements of `answer` up to date, and scroll to the end if that was in view. */
  #followAnswer(answer) {
    const elements = this.#answerElements.get(answer);
    if (!elements) return; // the other mode is shown
    const container = this.#container;
    const distanceToEnd = container.scrollHeight - container.scrollTop - container.clientHeight;
    this.#fillAnswer(answer, elements);
    if (distanceToEnd < FOLLOW_THRESHOLD_PIXELS) container.scrollTop = container.scrollHeight;
  }

  #createAnswer(answer) {
    const elements = {
      reasoning: createElement("div", { className: "reasoning-text" }),
      content: createElement("div", { className: "content" }),
      calls: createElement("div"),
      status: createElement("p", { className: "finish-reason" }, "Generating…"),
      sendButton: createElement("button", { className: "send-results", hidden: true }, "Send results"),
      segmentCount: 0,
      hasToken: false,
    };
    elements.sendButton.onclick = () => this.#callbacks.onSendResults(answer);
    const summary = createElement("summary", {}, "Reasoning");
    const reasoning = createElement("details", { className: "reasoning", open: true, hidden: true }, summary, elements.reasoning);
    if (answer.prompt !== null) elements.content.append(createElement("span", { className: "echoed-prompt" }, answer.prompt));
    this.#answerElements.set(answer, elements);
    this.#fillAnswer(answer, elements);
    const author = createElement("div", { className: "author" }, answer.modelName);
    const children = [author, reasoning, elements.content, elements.calls, elements.status, elements.sendButton];
    return createElement("article", { className: "entry assistant" }, ...children);
  }

  #fillAnswer(answer, elements) {
    for (const segment of answer.segments.slice(elements.segmentCount)) {
      if (segment.field === "reasoning") elements.reasoning.parentElement.hidden = false;
      elements[segment.field].append(segment.tokens.length ? this.#createToken(answer, segment, elements) : segment.text);
    }
    elements.segmentCount = answer.segments.length;
    const isLast = answer === this.#entries.at(-1);
    const newCalls = answer.toolCalls.slice(elements.calls.childElementCount);
    elements.calls.append(...newCalls.map((call) => this.#createToolCall(call, isLast)));

    if (!answer.finishReason) return;
    elements.status.textContent = describeFinishReason(answer);
    elements.sendButton.hidden = !isLast || !answer.toolCalls.length;
  }

  #createToken(answer, segment, elements) {
    const logprob = segment.tokens.reduce((sum, token) => sum + token.logprob, 0);
    const properties = { className: "token", role: "button", title: formatProbability(logprob) };
    const element = createElement("span", { ...properties, tabIndex: elements.hasToken ? -1 : 0 }, segment.text);
    elements.hasToken = true;
    element.style.setProperty("--shade", Math.min(logprob / LOGPROB_PER_SHADE, MAX_SHADE).toFixed(3));
    element.onclick = () => {
      const consequence = answer === this.#entries.at(-1) ? "" : " The later messages are removed.";
      showTokenPopover(element, segment.tokens, `Choose a token to continue from it.${consequence}`, (token, alternative) =>
        this.#callbacks.onChooseToken(answer, token, alternative),
      );
    };
    return element;
  }

  #createToolCall(call, acceptsResult) {
    const element = createElement("div", { className: "tool-call" }, createElement("code", {}, `${call.name}(${call.arguments})`));
    if (acceptsResult) {
      const label = `Result of ${call.name}`;
      const input = createElement("input", { value: call.result, placeholder: label, ariaLabel: label });
      input.oninput = () => {
        call.result = input.value;
        this.#callbacks.onEdit();
      };
      element.append(input);
    }
    return element;
  }
}

function createMessage(entry) {
  return createElement(
    "article",
    { className: `entry ${entry.role}` },
    createElement("div", { className: "author" }, entry.role === "user" ? "You" : `Result of ${entry.toolName}`),
    createElement("div", { className: "content" }, entry.text),
  );
}

/** Each answer is one tab stop. The arrow keys move between its tokens, and Enter or Space opens one. */
function moveTokenFocus(event) {
  if (!event.target.matches(".token")) return;
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step) {
    const tokens = [...event.target.closest(".entry").querySelectorAll(".token")];
    tokens[tokens.indexOf(event.target) + step]?.focus();
  } else if (event.key === "Enter" || event.key === " ") {
    event.target.click();
  } else {
    return;
  }
  event.preventDefault();
}
