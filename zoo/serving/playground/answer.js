// The data of one answer: segments of text with the tokens that produced them, tool calls and the finish reason.

/** Return an empty answer of `modelName`. `prompt` is the text that it continues, or null in a chat. */
export function createAnswer(modelName, prompt) {
  return { role: "assistant", modelName, prompt, segments: [], tokenIds: [], toolCalls: [], finishReason: null };
}

/** Add a streamed `choice` of either route to `answer`. */
export function appendChoice(answer, choice) {
  const tokens = (choice.logprobs?.content ?? []).map((entry) => ({
    ...convertLogprob(entry),
    index: answer.tokenIds.push(entry.id) - 1,
    bytes: entry.bytes,
    alternatives: entry.top_logprobs.map(convertLogprob),
  }));
  for (const call of choice.delta?.tool_calls ?? []) {
    answer.toolCalls.push({ id: call.id, ...call.function, result: "" });
  }
  const reasoning = choice.delta?.reasoning_content;
  const field = reasoning ? "reasoning" : "content";
  const text = reasoning ?? choice.delta?.content ?? choice.text ?? "";
  answer.segments.push(...alignTokens(text, tokens).map((segment) => ({ field, ...segment })));
}

/** Return the text of `answer` in `field`, which is "content" or "reasoning". */
function joinText(answer, field) {
  return answer.segments.map((segment) => (segment.field === field ? segment.text : "")).join("");
}

/** Return a transcript as the `messages` of a request. A turn that was stopped before any output is left out. */
export function convertToMessages(entries) {
  const messages = [];
  for (const entry of entries) {
    if (entry.role !== "assistant") {
      messages.push({ role: entry.role, content: entry.text, tool_call_id: entry.callId });
    } else if (entry.segments.length || entry.toolCalls.length) {
      messages.push({
        role: "assistant",
        content: joinText(entry, "content"),
        reasoning_content: joinText(entry, "reasoning"),
        tool_calls: entry.toolCalls.map((call) => ({
          id: call.id,
          type: "function",
          function: { name: call.name, arguments: call.arguments },
        })),
      });
    } else if (messages.at(-1)?.role === "user") {
      messages.pop();
    }
  }
  return messages;
}

function convertLogprob({ id, token, logprob }) {
  return { id, text: token, logprob };
}

/** Join the tokens that together encode a character, and return each group with its text. */
function groupTokens(tokens) {
  const decoder = new TextDecoder();
  const groups = [];
  let pendingTokens = [];
  for (const token of tokens) {
    pendingTokens.push(token);
    const text = decoder.decode(new Uint8Array(token.bytes), { stream: true });
    if (text) {
      groups.push({ text, tokens: pendingTokens });
      pendingTokens = [];
    }
  }
  return groups;
}

/**
 * Split the `text` of a chunk between its `tokens`. The match runs backwards, because the first tokens can be
 * delimiters that the server removed. Text that the server had buffered from an earlier token gets no token.
 */
function alignTokens(text, tokens) {
  const segments = [];
  let remainingText = text;
  for (const group of groupTokens(tokens).reverse()) {
    if (!remainingText) break;
    const candidates = [group.text, group.text.trimEnd()];
    let matchedText = candidates.find((candidate) => candidate && remainingText.endsWith(candidate));
    if (matchedText === undefined && group.text.includes(remainingText)) matchedText = remainingText;
    if (matchedText === undefined) continue;
    segments.unshift({ text: matchedText, tokens: group.tokens });
    remainingText = remainingText.slice(0, -matchedText.length);
  }
  if (remainingText) segments.unshift({ text: remainingText, tokens: [] });
  return segments;
}
