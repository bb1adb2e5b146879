// The playground's state and actions.

import { appendChoice, convertToMessages, createAnswer } from "./answer.js";
import { fetchModels, openStream } from "./api.js";
import { readChatParameters, readSamplingParameters } from "./settings.js";
import { loadValue, saveValue } from "./storage.js";
import { hideTokenPopover } from "./token_popover.js";
import { TranscriptView } from "./transcript.js";
import { describeError } from "./wording.js";

const ALTERNATIVE_COUNT = 5;
const getElement = (id) => document.getElementById(id);
const settingFields = [...document.querySelectorAll("[data-setting]")];

// Each mode has its own draft and, per pane, its own model and transcript.
const form = loadValue("form", {
  mode: "continue",
  drafts: { continue: "Once upon a time", chat: "" },
  modelNames: { continue: [], chat: [] },
  settings: {},
  apiKey: "",
});
const transcripts = loadValue("transcripts", { continue: [[], []], chat: [[], []] });
const panes = [...document.querySelectorAll(".pane")].map((element, paneIndex) => ({
  element,
  select: element.querySelector("select"),
  container: element.querySelector(".transcript"),
  view: new TranscriptView(element.querySelector(".transcript"), {
    onChooseToken: (answer, token, alternative) => continueFromToken(paneIndex, answer, token, alternative),
    onSendResults: (answer) => sendToolResults(paneIndex, answer),
    onEdit: saveState,
  }),
}));
let models = [];
let activeController = null;

function saveState() {
  saveValue("form", form);
  saveValue("transcripts", transcripts);
}

// Rendering

function listModels(mode) {
  return models.filter((model) => mode === "continue" || model.chat);
}

function renderPage() {
  const isChat = form.mode === "chat";
  getElement("mode").value = form.mode;
  getElement("prompt").value = form.drafts[form.mode];
  getElement("prompt").placeholder = isChat ? "Message (Enter sends, Shift+Enter adds a line)" : "Text to continue";
  getElement("run").textContent = isChat ? "Send" : "Run";
  getElement("chat-settings").hidden = !isChat;
  renderButtons();
  panes.forEach((pane, paneIndex) => {
    renderModelSelect(paneIndex);
    renderTranscript(paneIndex);
  });
}

function renderModelSelect(paneIndex) {
  const names = listModels(form.mode).map((model) => model.id);
  const options = names.map((name) => new Option(name, name));
  const { select } = panes[paneIndex];
  select.replaceChildren(...(paneIndex ? [new Option("No second model", ""), ...options] : options));
  const savedName = form.modelNames[form.mode][paneIndex];
  const isOffered = [...select.options].some((option) => option.value === savedName);
  select.value = isOffered ? savedName : (names[paneIndex] ?? "");
}

function renderTranscript(paneIndex) {
  const pane = panes[paneIndex];
  const entries = transcripts[form.mode][paneIndex];
  const isUnused = paneIndex > 0 && !pane.select.value && !entries.length;
  pane.container.hidden = isUnused;
  pane.element.hidden = isUnused && !models.length;
  hideTokenPopover();
  pane.view.render(entries);
}

function renderButtons() {
  const isEmptyMessage = form.mode === "chat" && !form.drafts.chat.trim();
  getElement("run").disabled = activeController !== null || isEmptyMessage || !listModels(form.mode).length;
  getElement("stop").disabled = activeController === null;
}

function showError(error, mode, modelName) {
  const element = getElement("error");
  const lines = new Set([...element.textContent.split("\n"), describeError(error, mode, modelName)]);
  element.textContent = [...lines].filter(Boolean).join("\n");
  element.hidden = false;
  settingFields.find((field) => field.id === error.param)?.setAttribute("aria-invalid", "true");
  if (error.param === "tools") getElement("chat-settings").open = true;
  if (error.code === "invalid_api_key") getElement("key-form").hidden = false;
  element.scrollIntoView({ block: "nearest" });
}

function clearError() {
  getElement("error").textContent = "";
  getElement("error").hidden = true;
  for (const field of settingFields) field.removeAttribute("aria-invalid");
}

// Generation

/** Stop the running generation, and run `generate(signal)` in its place. */
async function startGeneration(generate) {
  activeController?.abort();
  const controller = new AbortController();
  activeController = controller;
  clearError();
  renderButtons();
  await generate(controller.signal);
  if (activeController === controller) activeController = null;
  renderButtons();
}

function buildRequest({ mode, model, history, prompt, forcedTokens }) {
  const body = { ...readSamplingParameters(), model: model.id };
  if (forcedTokens) body.forced_tokens = forcedTokens;
  if (forcedTokens && body.max_tokens !== undefined) body.max_tokens += forcedTokens.length;
  if (model.logprobs) {
    body.return_token_ids = true;
    Object.assign(body, mode === "chat" ? { logprobs: true, top_logprobs: ALTERNATIVE_COUNT } : { logprobs: ALTERNATIVE_COUNT });
  }
  body.stream_options = { include_usage: true };
  if (mode === "continue") return { path: "v1/completions", body: { ...body, prompt } };
  return { path: "v1/chat/completions", body: { ...body, ...readChatParameters(convertToMessages(history)) } };
}

/**
 * Stream an answer into a pane. The transcript becomes `history` and the answer only once the server has accepted
 * the request, so a rejected request changes nothing.
 */
async function streamAnswer({ paneIndex, modelName, history, prompt = null, forcedTokens, signal, onAccepted }) {
  const { mode } = form;
  const { view } = panes[paneIndex];
  const model = models.find((candidate) => candidate.id === modelName) ?? { id: modelName };
  const answer = createAnswer(modelName, prompt);
  try {
    const { path, body } = buildRequest({ mode, model, history, prompt, forcedTokens });
    const chunks = await openStream(path, { apiKey: form.apiKey, body, signal });
    transcripts[mode][paneIndex] = [...history, answer];
    onAccepted?.();
    saveState();
    if (form.mode === mode) renderTranscript(paneIndex);
    for await (const { choices, usage } of chunks) {
      if (usage) {
        answer.tokenCount = usage.completion_tokens;
        const isContextFull = usage.total_tokens >= model.context_length && answer.tokenCount !== body.max_tokens;
        if (answer.finishReason === "length" && isContextFull) answer.finishReason = "context";
        continue;
      }
      answer.finishReason = choices[0].finish_reason;
      appendChoice(answer, choices[0]);
      view.updateAnswer(answer);
    }
  } catch (error) {
    answer.finishReason ??= signal.aborted ? "stopped" : "error";
    if (!signal.aborted) showError(error, mode, modelName);
  }
  view.updateAnswer(answer);
  saveState();
}

function submitDraft() {
  const { mode } = form;
  const text = form.drafts[mode];
  const clearDraft = () => {
    if (form.drafts.chat === text) form.drafts.chat = "";
    if (form.mode === "chat") getElement("prompt").value = form.drafts.chat;
  };
  const generateInPane = (paneIndex, signal) => {
    const options = { paneIndex, modelName: panes[paneIndex].select.value, signal };
    if (!options.modelName) return null;
    if (mode === "continue") return streamAnswer({ ...options, history: [], prompt: text });
    const history = [...transcripts.chat[paneIndex], { role: "user", text }];
    return streamAnswer({ ...options, history, onAccepted: clearDraft });
  };
  startGeneration((signal) => Promise.all(panes.map((_, paneIndex) => generateInPane(paneIndex, signal))));
}

function continueFromToken(paneIndex, answer, token, alternative) {
  hideTokenPopover();
  const entries = transcripts[form.mode][paneIndex];
  const history = entries.slice(0, entries.indexOf(answer));
  const forcedTokens = [...answer.tokenIds.slice(0, token.index), alternative.id];
  const { modelName, prompt } = answer;
  startGeneration((signal) => streamAnswer({ paneIndex, modelName, history, prompt, forcedTokens, signal }));
}

function sendToolResults(paneIndex, answer) {
  const results = answer.toolCalls.map((call) => ({ role: "tool", text: call.result, callId: call.id, toolName: call.name }));
  const history = [...transcripts.chat[paneIndex], ...results];
  startGeneration((signal) => streamAnswer({ paneIndex, modelName: answer.modelName, history, signal }));
}

function clearTranscripts() {
  activeController?.abort();
  transcripts[form.mode] = panes.map(() => []);
  clearError();
  panes.forEach((_, paneIndex) => renderTranscript(paneIndex));
  saveState();
}

// Start-up

async function loadModels() {
  clearError();
  try {
    models = await fetchModels(form.apiKey);
  } catch (error) {
    showError(error);
    return;
  }
  getElement("key-form").hidden = true;
  const chatOption = getElement("mode").querySelector("[value=chat]");
  chatOption.disabled = !listModels("chat").length;
  chatOption.textContent = chatOption.disabled ? "No chat model" : "Chat";
  if (chatOption.disabled) form.mode = "continue";
  renderPage();
}

function addEventListeners() {
  const prompt = getElement("prompt");
  prompt.oninput = () => {
    form.drafts[form.mode] = prompt.value;
    renderButtons();
  };
  prompt.onkeydown = (event) => {
    const isShortcut = form.mode === "chat" ? !event.shiftKey : event.ctrlKey || event.metaKey;
    if (event.key !== "Enter" || event.isComposing || !isShortcut) return;
    event.preventDefault();
    getElement("run").click();
  };
  for (const field of settingFields) {
    field.oninput = () => (form.settings[field.id] = field.value);
  }
  panes.forEach(({ select }, paneIndex) => {
    select.onchange = () => {
      form.modelNames[form.mode][paneIndex] = select.value;
      renderTranscript(paneIndex);
    };
  });
  getElement("mode").onchange = (event) => {
    form.mode = event.target.value;
    clearError();
    renderPage();
  };
  getElement("composer").onsubmit = (event) => {
    event.preventDefault();
    submitDraft();
  };
  getElement("key").oninput = (event) => (form.apiKey = event.target.value.trim());
  getElement("key-form").onsubmit = (event) => {
    event.preventDefault();
    loadModels();
  };
  getElement("stop").onclick = () => activeController?.abort();
  getElement("clear").onclick = clearTranscripts;
  for (const type of ["input", "change"]) addEventListener(type, () => saveValue("form", form));
  addEventListener("pagehide", saveState);
}

for (const entry of Object.values(transcripts).flat(2)) {
  if (entry.role === "assistant") entry.finishReason ??= "interrupted";
}
for (const field of settingFields) field.value = form.settings[field.id] ?? field.value;
getElement("key").value = form.apiKey;
addEventListeners();
renderPage();
if ("requiresKey" in document.body.dataset && !form.apiKey) {
  getElement("key-form").hidden = false;
} else {
  loadModels();
}
