// Keeps the page's state across reloads. It is stored per tab, so tabs are independent and nothing outlives them.

const KEY_PREFIX = "gpt-zoo-playground:";

/** Return the value stored under `key`, or `defaultValue`. */
export function loadValue(key, defaultValue) {
  const text = sessionStorage.getItem(KEY_PREFIX + key);
  return text === null ? defaultValue : JSON.parse(text);
}

/** Store `value` under `key`. If that exceeds the quota, store it without its token probabilities. */
export function saveValue(key, value) {
  try {
    sessionStorage.setItem(KEY_PREFIX + key, JSON.stringify(value));
  } catch (error) {
    if (error.name !== "QuotaExceededError") throw error;
    const text = JSON.stringify(value, (name, member) => (name === "tokens" ? [] : member));
    sessionStorage.setItem(KEY_PREFIX + key, text);
  }
}
