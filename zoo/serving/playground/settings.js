// Converts the page's setting fields to request parameters.

import { ApiError } from "./api.js";

const NUMBER_PARAMETERS = ["temperature", "top_p", "max_tokens", "seed"];

/** Return the sampling parameters. An empty field leaves the server's default. */
export function readSamplingParameters() {
  const parameters = {};
  for (const param of NUMBER_PARAMETERS) {
    const input = document.getElementById(param);
    if (input.validity.badInput) throw new ApiError({ message: "must be a number.", param });
    if (input.value !== "") parameters[param] = Number(input.value);
  }
  return parameters;
}

/** Return the parameters of a chat request for `messages`, with the system message, the tools and reasoning. */
export function readChatParameters(messages) {
  const systemMessage = document.getElementById("system").value;
  const reasoning = document.getElementById("reasoning").value;
  return {
    messages: systemMessage.trim() ? [{ role: "system", content: systemMessage }, ...messages] : messages,
    tools: readTools(),
    chat_template_kwargs: reasoning ? { enable_thinking: reasoning === "on" } : {},
  };
}

function readTools() {
  try {
    return JSON.parse(document.getElementById("tools").value.trim() || "[]");
  } catch (error) {
    throw new ApiError({ message: `must be valid JSON (${error.message}).`, param: "tools" });
  }
}
