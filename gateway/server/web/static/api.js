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

  /** Paths are relative, so that the page works under a proxy's prefix. */
  async fetch(path, { headers = {}, ...options } = {}) {
    const key = this.#keyField.value.trim();
    if (/[^ -~]/.test(key)) throw new ApiError("An API key holds only ASCII characters.", 401);
    if (key) headers = { ...headers, Authorization: `Bearer ${key}` };
    if (options.body) headers = { ...headers, "Content-Type": "application/json" };
    return fetch(path, { cache: "no-store", ...options, headers });
  }

  async request(path, options) {
    const response = await this.fetch(path, options);
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    throw new ApiError(body?.error?.message ?? `HTTP ${response.status}`, response.status, body?.error ?? {});
  }
}

export async function* textOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let read = await reader.read(); !read.done; read = await reader.read()) yield read.value;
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
      if (field("data: ")) yield { id: field("id: "), data: field("data: ") };
    }
  }
}
