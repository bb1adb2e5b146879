// A client of the server's OpenAI-compatible routes.

/** An error that the server, or the page's own validation, reported. `param` names the setting that caused it. */
export class ApiError extends Error {
  constructor({ message, param = null, code = null }) {
    super(message);
    this.param = param;
    this.code = code;
  }
}

async function sendRequest(path, { apiKey, body, signal }) {
  if (/[^\x20-\x7e]/.test(apiKey)) {
    throw new ApiError({ message: "An API key is printable ASCII.", code: "invalid_api_key" });
  }
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", Authorization: `Bearer ${apiKey}` },
    body: JSON.stringify(body),
    signal,
  });
  if (!response.ok) {
    const isJson = response.headers.get("Content-Type")?.includes("json");
    const details = isJson ? (await response.json()).error : null;
    throw new ApiError(details ?? { message: `The server answered with status ${response.status}.` });
  }
  return response;
}

/** Return the server's models. */
export async function fetchModels(apiKey) {
  const response = await sendRequest("v1/models", { apiKey });
  return (await response.json()).data;
}

/** Start a streamed request. Once the server has accepted it, return an async iterator over its chunks. */
export async function openStream(path, options) {
  return iterateChunks(await sendRequest(path, { ...options, body: { ...options.body, stream: true } }));
}

async function* iterateChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) throw new ApiError({ message: "The connection closed before the answer was complete." });
    const events = (buffer + value).split("\n\n");
    buffer = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
}
