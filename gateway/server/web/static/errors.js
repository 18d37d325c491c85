// What a failed reply means to the user, and what may help.

const BY_CODE = {
  context_length_exceeded: "This chat is too long for the model",
  model_not_found: "The server does not offer this model",
  text_only: "This model reads only text",
  abandoned: "The reply ended while no page was open to receive it",
};
const BY_STATUS = {
  401: "The server needs a valid API key",
  403: "The server does not allow this",
  413: "This chat is too large to send",
  429: "The server is busy. Try again in a moment",
  500: "Something went wrong on the server",
  502: "The model's server failed or cannot be reached",
  503: "The model is not ready. Try again in a moment",
  504: "The model took too long to answer",
};
// Servers that take no pictures say so in many ways, and some with a 500.
const MAY_BE_ABOUT_PICTURES = [400, 413, 415, 422, 500, 502];
const SETTINGS = {
  max_tokens: "max tokens",
  temperature: "temperature",
  top_p: "top p",
  top_k: "top k",
  min_p: "min p",
  seed: "seed",
  repetition_penalty: "repetition penalty",
  presence_penalty: "presence penalty",
  logprobs: "token colours",
};

export const headlineOf = ({ title, status, code }) => BY_CODE[code] ?? BY_STATUS[status] ?? title;

/** Each remedy has a `label`, and a field to `point` at or a switch to `turnOn` before a retry. */
export function remediesFor({ error, hasEarlierPictures }) {
  if (!error) return [];
  const { status, code, param } = error;
  const remedies = [];
  if (status === 401) remedies.push({ label: "Enter a key", point: "key" });
  if (SETTINGS[param]) remedies.push({ label: `Change ${SETTINGS[param]}`, point: param });
  if (code === "context_length_exceeded") remedies.push({ label: "Drop old turns and retry", turnOn: "truncate" });
  if (code === "text_only" || code === "model_not_found") remedies.push({ label: "Choose a model", point: "model" });
  if (hasEarlierPictures && MAY_BE_ABOUT_PICTURES.includes(status)) {
    remedies.push({ label: "Leave earlier pictures out and retry", turnOn: "withoutPictures" });
  }
  return remedies;
}
