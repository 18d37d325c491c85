// Fills in one reply from a resumable stream, across broken connections and reloads.

import { ApiError, eventsOf } from "./api.js";

const RETRY_MS = 1000;
const MAX_RETRIES = 60;
const SERVER_RESTARTING = [502, 503, 504];

export function randomId() {
  const random = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(random, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Plain data, because it is saved for a reload. */
export function newReply() {
  return { session: randomId(), state: "streaming", text: "", reasoning: "", tokens: [] };
}

export class Generation {
  #api;
  #reply;
  #onChange;
  #abort = new AbortController();
  #opening;
  #hasConnected = false;
  #isOwnRequest = false;
  #isDropped = false;

  constructor(api, reply, onChange) {
    this.#api = api;
    this.#reply = reply;
    this.#onChange = onChange;
  }

  /** Until then, the tab that sent the message knows better how its reply fares. */
  get hasOwnSource() {
    return this.#isOwnRequest || this.#hasConnected;
  }

  /** Without a body, joins the stream that another tab, or an earlier visit, began. */
  async run(body) {
    this.#isOwnRequest = Boolean(body);
    for (let retries = 0; this.#isRunning; retries++) {
      let cause = "The server does not answer.";
      try {
        this.#opening = this.#open(body);
        const response = await this.#opening;
        body = null;
        this.#noteConnected(response);
        for await (const event of eventsOf(response)) {
          this.#accept(event);
          retries = 0;
        }
      } catch (error) {
        const refused = error instanceof ApiError;
        if (refused && body) return this.#fail("The server refused this message", error.message, error);
        if (refused && !this.#isPassing(error)) {
          const detail = error.status === 404 ? "The server no longer has the rest of it." : error.message;
          return this.#fail("The reply cannot be resumed", detail, error);
        }
        if (refused) cause = error.message;
      }
      if (!this.#isRunning) return;
      if (retries >= MAX_RETRIES) return this.#fail("The reply broke off", cause);
      this.#update({ reconnecting: true });
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }

  /** Hanging up is not enough: the server keeps a resumable stream going. */
  async stop() {
    this.#update({ state: "stopped" });
    // A browser has few connections to a server, and the other replies may hold the rest.
    if (this.#hasConnected) this.#abort.abort();
    const path = `v1/cancel/${this.#reply.session}`;
    const cancel = () => this.#api.request(path, { method: "POST" }).catch(() => null);
    if (!(await cancel())) {
      // It may have overtaken the request that it was meant for.
      await this.#opening.then(cancel, () => null);
    }
    this.#abort.abort();
  }

  /** Hangs up, and leaves the reply as it is. */
  drop() {
    this.#isDropped = true;
    this.#abort.abort();
  }

  get #isRunning() {
    return this.#reply.state === "streaming" && !this.#isDropped;
  }

  #isPassing({ status }) {
    // The other tab's request may still be on its way.
    const mayBeEarly = status === 404 && !this.hasOwnSource && !this.#reply.lastEventId;
    return mayBeEarly || SERVER_RESTARTING.includes(status);
  }

  #open(body) {
    const { session, lastEventId } = this.#reply;
    const { signal } = this.#abort;
    if (body) {
      const post = { method: "POST", headers: { "X-Session-Id": session }, signal };
      return this.#api.request("v1/chat/completions", { ...post, body: JSON.stringify(body) });
    }
    // The session header lets a proxy pick the replica that has the stream.
    const headers = { "X-Session-Id": session };
    if (lastEventId) headers["Last-Event-ID"] = lastEventId;
    return this.#api.request(`v1/streams/${session}`, { headers, signal });
  }

  #noteConnected(response) {
    this.#hasConnected = true;
    const ignored = response.headers.get("X-Tidemill-Ignored")?.split(", ") ?? [];
    const withoutPictures = this.#reply.withoutPictures || ignored.includes("messages.image");
    const withoutPages = this.#reply.withoutPages || ignored.some((name) => name.startsWith("messages.file"));
    this.#update({ reconnecting: false, withoutPictures, withoutPages });
  }

  /** Adds one server-sent event to the reply. */
  #accept({ id, data }) {
    const reply = this.#reply;
    if (reply.state !== "streaming") return;
    if (data === "[DONE]") return this.#update({ state: "done" });
    const { error, choices, usage, timings, context, model } = JSON.parse(data);
    if (error?.code === "cancelled") return this.#update({ state: "stopped" });
    // An error with no id is not part of the stream, which goes on once the server is back.
    if (error && !id && error.code !== "not_resumable") throw new ApiError(error.message, 503);
    if (error) return this.#fail("The reply broke off", error.message, { code: error.code });
    const { delta, logprobs, finish_reason } = choices[0] ?? {};
    for (const { token, logprob, bytes, top_logprobs } of logprobs?.content ?? []) {
      const top = top_logprobs.map((alternative) => [alternative.token, alternative.logprob]);
      reply.tokens.push({ token, logprob, bytes, top });
    }
    this.#update({
      lastEventId: id,
      model,
      text: reply.text + (delta?.content ?? ""),
      reasoning: reply.reasoning + (delta?.reasoning_content ?? ""),
      finish: finish_reason ?? reply.finish,
      usage: usage ?? reply.usage,
      timings: timings ?? reply.timings,
      dropped: context?.dropped_messages ?? reply.dropped,
    });
  }

  #fail(title, detail, { status, code, param } = {}) {
    this.#update({ state: "failed", error: { title, detail, status, code, param } });
  }

  #update(changes) {
    if (!this.#isRunning) return;
    Object.assign(this.#reply, changes);
    this.#onChange();
  }
}
