// Polls the server for the status line, the charts and the list of models.

import { ApiError } from "./api.js";
import { Chart } from "./chart.js";
import { byId, setText } from "./dom.js";
import { notify } from "./notices.js";

const POLL_MS = 1000;
const PATIENCE_MS = 10_000;
const STATUS_TEXT = { ready: "Ready", idle: "Ready", loading: "Loading", failed: "Model failed" };

export class Monitor {
  #api;
  #settings;
  #models;
  #speed = new Chart("speed", "Tokens a second", 10);
  #queue = new Chart("queue", "Queue", 2);
  #kv = new Chart("kv", "KV cache in use", 1);
  #previous = null;
  #listing = null;
  #locked = false;

  constructor(api, settings, models) {
    this.#models = models;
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
    notify("server", "");
  }

  /** Waits for the list of models. If there is none, it shows why. */
  async isServerReady() {
    try {
      await this.#listModels();
      return true;
    } catch (error) {
      this.#lost(error);
      if (error.status === 401) this.#settings.point("key");
      return false;
    }
  }

  #listModels() {
    this.#listing ??= this.#models.list(AbortSignal.timeout(PATIENCE_MS)).catch((error) => {
      this.#listing = null;
      throw error;
    });
    return this.#listing;
  }

  async #poll() {
    const options = { signal: AbortSignal.timeout(PATIENCE_MS) };
    await this.#listModels();
    const health = await this.#api.fetch("health", options);
    const { models } = await health.json();
    if (this.#models.isOutdated(models ?? {})) this.#listing = null;
    const metrics = await this.#api.fetch("metrics", options);
    // The list of models is kept, so it is here that a withdrawn key shows.
    if (metrics.status === 401) throw new ApiError(this.#api.keyAdvice, 401);
    // A proxy may keep the metrics to itself, and the chat works without them.
    if (metrics.ok) this.#draw(await metrics.text());
    else this.#blankCharts();
    const model = this.#settings.model || this.#settings.transcription.model;
    const { status, error } = models?.[model] ?? {};
    const failure = status === "failed" ? `The model ${model} does not work. ${error ?? ""}` : "";
    showStatus(STATUS_TEXT[status] ?? "Unavailable", failure);
  }

  #lost(error) {
    // A refused key is not tried again every second.
    this.#locked = error.status === 401;
    this.#listing = null;
    this.#blankCharts();
    if (this.#locked) showStatus(this.#api.hasKey ? "Wrong key" : "Needs a key", this.#api.keyAdvice);
    else if (error instanceof ApiError) showStatus("Offline", `The server cannot be used just now. ${error.message}`);
    else showStatus("Offline", "The server does not answer.");
  }

  #blankCharts() {
    this.#previous = null;
    for (const chart of [this.#speed, this.#queue, this.#kv]) chart.unknown();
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

function showStatus(text, problem) {
  const status = byId("status");
  setText(status, text);
  notify("server", problem);
  status.dataset.ready = text === STATUS_TEXT.ready;
}
