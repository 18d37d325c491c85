import { savedKey } from "./storage.js";

/** The server answered with an error. A broken connection is a TypeError instead. */
export class ApiError extends Error {
  constructor(message, status, { code, param } = {}) {
    super(message);
    Object.assign(this, { status, code, param });
  }
}

export class Api {
  #keyField;

  constructor(keyField, onKeyChange) {
    this.#keyField = keyField;
    keyField.value = savedKey.read("");
    keyField.form.addEventListener("submit", (event) => event.preventDefault());
    keyField.addEventListener("change", () => {
      savedKey.write(keyField.value);
      onKeyChange();
    });
  }

  get hasKey() {
    return this.#keyField.value.trim() !== "";
  }

  get keyAdvice() {
    return this.hasKey ? "The server does not accept this API key." : "This server needs an API key.";
  }

  /** Returns the headers that carry the API key, if one has been typed. */
  keyHeaders() {
    const key = this.#keyField.value.trim();
    if (/[^ -~]/.test(key)) throw new ApiError("An API key holds only ASCII characters.", 401);
    return key ? { Authorization: `Bearer ${key}` } : {};
  }

  /** Paths are relative, so that the page works under a proxy's prefix. */
  async fetch(path, options = {}) {
    const headers = { ...options.headers, ...this.keyHeaders() };
    if (typeof options.body === "string") headers["Content-Type"] = "application/json";
    return fetch(path, { cache: "no-store", ...options, headers });
  }

  /** Fetches, and throws an ApiError unless the server answers with success. */
  async request(path, options) {
    const response = await this.fetch(path, options);
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    const error = body?.error ?? {};
    throw new ApiError(error.message ?? `The server gave no reason (status ${response.status}).`, response.status, error);
  }
}

async function* textOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;
    yield value;
  }
}

/** Server-sent events as {id, data}. EventSource can neither post nor send a key. */
export async function* eventsOf(response) {
  let pending = "";
  for await (const text of textOf(response)) {
    const blocks = (pending + text).split("\n\n");
    pending = blocks.pop();
    for (const block of blocks) {
      const lines = block.split("\n");
      const field = (name) => lines.find((line) => line.startsWith(name))?.slice(name.length);
      const data = field("data: ");
      if (data) yield { id: field("id: "), data };
    }
  }
}
