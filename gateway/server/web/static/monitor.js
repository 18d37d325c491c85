// Polls the server for the status line, the charts and the list of models.

import { Chart } from "./chart.js";
import { byId, setText } from "./dom.js";

const POLL_MS = 1000;
const PATIENCE_MS = 10_000;
const STATUS_TEXT = { ready: "Ready", idle: "Ready", loading: "Loading", failed: "Model failed" };

export class Monitor {
  #api;
  #settings;
  #speed = new Chart("speed", "Tokens a second", 10);
  #queue = new Chart("queue", "Queue", 2);
  #kv = new Chart("kv", "KV cache in use", 1);
  #previous = null;
  #listing = null;
  #served;
  #locked = false;

  constructor(api, settings) {
    this.#api = api;
    this.#settings = settings;
    byId("charts").append(this.#speed.node, this.#queue.node, this.#kv.node);
  }

  async run() {
    for (;;) {
      if (!document.hidden && !this.#locked) await this.#poll().catch((error) => this.#lost(error));
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  }

  keyChanged() {
    this.#listing = null;
    this.#locked = false;
  }

  /** Settles once the models can be chosen, or cannot be listed. */
  listModels() {
    this.#listing ??= this.#list().catch((error) => {
      this.#listing = null;
      throw error;
    });
    return this.#listing;
  }

  async #list() {
    const response = await this.#api.request("v1/models", { signal: AbortSignal.timeout(PATIENCE_MS) });
    const { data } = await response.json();
    const chatting = data.filter(({ tasks }) => tasks?.includes("generate") ?? true);
    this.#settings.models = (chatting.length ? chatting : data).map(({ id }) => id);
    this.#served = data.map(({ id }) => id);
  }

  async #poll() {
    const options = { signal: AbortSignal.timeout(PATIENCE_MS) };
    await this.listModels();
    const health = await this.#api.fetch("health", options);
    const { models } = await health.json();
    const names = Object.keys(models ?? {});
    if (names.length !== this.#served.length || names.some((name) => !this.#served.includes(name))) {
      this.#listing = null;
    }
    const { status, error } = models?.[this.#settings.model] ?? {};
    const metrics = await this.#api.request("metrics", options);
    this.#draw(await metrics.text());
    showStatus(STATUS_TEXT[status] ?? "Unavailable", error);
  }

  #lost(error) {
    // A refused key is not tried again every second.
    this.#locked = error.status === 401;
    this.#listing = null;
    this.#previous = null;
    for (const chart of [this.#speed, this.#queue, this.#kv]) chart.unknown();
    const locked = this.#api.hasKey ? "Wrong key" : "Needs a key";
    showStatus(this.#locked ? locked : "Offline", error.message);
  }

  #draw(page) {
    const time = performance.now() / 1000;
    const total = (name) => samples(page, name).reduce((sum, value) => sum + value, 0);
    const tokens = total("vllm:generation_tokens_total");
    if (this.#previous) {
      const speed = Math.max(0, tokens - this.#previous.tokens) / (time - this.#previous.time);
      this.#speed.add(time, speed.toFixed(0), speed);
    }
    this.#previous = { time, tokens };
    const running = total("vllm:num_requests_running");
    const waiting = total("vllm:num_requests_waiting");
    this.#queue.add(time, `${running} running, ${waiting} waiting`, running, waiting);
    const fullest = 100 * Math.max(0, ...samples(page, "vllm:kv_cache_usage_perc"));
    this.#kv.add(time, `${fullest.toFixed(1)}%`, fullest);
  }
}

/** One metric's value for each engine, from Prometheus's text format. */
function samples(page, name) {
  const lines = page.split("\n").filter((line) => line.startsWith(`${name}{`));
  return lines.map((line) => Number(line.slice(line.lastIndexOf(" "))));
}

function showStatus(text, detail = "") {
  const status = byId("status");
  setText(status, text);
  status.title = detail;
  status.dataset.ready = text === STATUS_TEXT.ready;
}
