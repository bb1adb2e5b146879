// Describes errors, finish reasons and probabilities with the page's own labels.

import { ApiError } from "./api.js";

const LABELS_BY_PARAMETER = {
  temperature: "Temperature",
  top_p: "Top-p",
  max_tokens: "Max tokens",
  seed: "Seed",
  tools: "Tools",
  prompt: "The prompt",
};
const FINISH_REASONS = {
  stop: "The model ended the text.",
  tool_calls: "The model called a tool and is waiting for the result.",
  length: "Stopped at Max tokens.",
  context: "Stopped because the model's context is full.",
  content_filter: "A guard on the server blocked or redacted text.",
  stopped: "You stopped the generation.",
  interrupted: "Interrupted by a reload.",
  error: "Interrupted by an error or a lost connection.",
};

/** Return a sentence for `error`, which occurred in `mode` with the model `modelName`. */
export function describeError(error, mode, modelName) {
  if (!(error instanceof ApiError)) return "The server cannot be reached. Check that it is running, and try again.";
  if (error.code === "invalid_api_key") return "The API key is missing or wrong. Enter it at the top of the page.";
  if (error.code === "context_length_exceeded") {
    const remedy = mode === "chat" ? "Shorten the message, or press Clear to start a new chat." : "Shorten it.";
    return `${modelName}: ${error.message} ${remedy}`;
  }
  const label = LABELS_BY_PARAMETER[error.param];
  if (!label) return modelName ? `${modelName}: ${error.message}` : error.message;
  const cause = error.message.replace(`${error.param}: `, "").replace(/^Input should/, "must");
  return cause.startsWith("must") ? `${label} ${cause}` : `${label}: ${cause}`;
}

/** Return a sentence that says why `answer` ended, and how long it is. */
export function describeFinishReason(answer) {
  const tokenCount = answer.tokenCount === 1 ? " 1 token." : ` ${answer.tokenCount} tokens.`;
  return FINISH_REASONS[answer.finishReason] + (answer.tokenCount ? tokenCount : "");
}

/** Return a log-probability as a percentage, never in exponent notation. */
export function formatProbability(logprob) {
  const percent = 100 * Math.exp(logprob);
  if (percent > 99.9) return ">99.9%";
  if (percent < 0.01) return "<0.01%";
  return `${percent.toFixed(percent < 1 ? 2 : 1)}%`;
}

/** Return a token's text with its whitespace made visible. */
export function formatToken(text) {
  return text.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥") || "(empty)";
}
