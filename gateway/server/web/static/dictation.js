// Turns a recording or an audio file into text for the message box.

import { ApiError, eventsOf } from "./api.js";
import { byId, setText } from "./dom.js";
import { record } from "./microphone.js";
import { notify } from "./notices.js";

const TICK_MS = 250;
const PREVIEW_LENGTH = 60;

// Browsers call a WebM or MP4 file a video, whatever it holds, and know no type for some endings.
export const hasSound = ({ type, name }) => /^(audio|video)\//.test(type) || /\.(m4a|flac|opus|ogg)$/i.test(name);

export class Dictation {
  #api;
  #settings;
  #write;
  // Files that wait for their transcript. The first is under way, or has failed.
  #files = [];
  // Set while the microphone or the server is at work.
  #abort = null;
  #stopRecording = null;

  /** `write` takes each transcript. */
  constructor(api, settings, write) {
    this.#api = api;
    this.#settings = settings;
    this.#write = write;
    byId("record").addEventListener("click", () => {
      if (this.#stopRecording) this.#stopRecording();
      else if (!this.#abort) this.#run((signal) => this.#record(signal));
    });
    byId("retry-dictation").addEventListener("click", () => this.#run());
    byId("cancel-dictation").addEventListener("click", () => this.cancel());
  }

  add(file) {
    if (this.#abort) {
      this.#files.push(file);
      return;
    }
    this.#files = [file];
    this.#run();
  }

  /** Discards the recording and the files. Returns whether there were any. */
  cancel() {
    if (byId("dictation").hidden) return false;
    this.#abort?.abort();
    this.#abort = null;
    this.#files = [];
    notify("dictation", "");
    this.#show("idle");
    byId("prompt").focus();
    return true;
  }

  /** Does what comes `first`, and then transcribes the files. */
  async #run(first) {
    this.#abort = new AbortController();
    const { signal } = this.#abort;
    notify("dictation", "");
    try {
      await first?.(signal);
      while (this.#files.length) {
        await this.#transcribe(this.#files[0], signal);
        this.#files.shift();
      }
    } catch (error) {
      if (signal.aborted) return;
      notify("dictation", error.message);
    }
    this.#abort = null;
    // A file that failed is kept, since a recording cannot be picked again.
    if (this.#files.length) this.#show("failed", `No transcript of ${this.#files[0].name}`);
    else this.#show("idle");
  }

  async #record(signal) {
    this.#files = [];
    this.#show("asking", "Waiting for the microphone");
    const { file, stop } = await record();
    // The browser's question may have been answered after Cancel was pressed.
    if (signal.aborted) stop();
    signal.throwIfAborted();
    signal.addEventListener("abort", stop);
    this.#stopRecording = stop;
    const start = performance.now();
    const tick = () => {
      const text = `Recording ${clock(performance.now() - start)}. Press the microphone to finish.`;
      if (!signal.aborted) this.#show("recording", text);
    };
    const timer = setInterval(tick, TICK_MS);
    tick();
    const recorded = await file;
    clearInterval(timer);
    this.#stopRecording = null;
    signal.throwIfAborted();
    this.#files.unshift(recorded);
  }

  async #transcribe(file, signal) {
    this.#show("transcribing", `Transcribing ${file.name}`);
    let text;
    try {
      text = await this.#request(file, signal);
    } catch (error) {
      throw new Error(`${file.name} could not be transcribed: ${causeOf(error)}`);
    }
    signal.throwIfAborted();
    if (text) this.#write(text);
    else notify("dictation", `No speech was heard in ${file.name}.`);
  }

  /** Returns a file's transcript, and shows the progress meanwhile. */
  async #request(file, signal) {
    const body = new FormData();
    for (const [name, value] of Object.entries(this.#settings.transcription)) body.set(name, value);
    body.set("stream", "true");
    body.set("file", file);
    const response = await this.#api.request("v1/audio/transcriptions", { method: "POST", body, signal });
    let heard = "";
    for await (const { data } of eventsOf(response)) {
      signal.throwIfAborted();
      const { type, text, delta, position, duration, error } = JSON.parse(data);
      if (error) throw new ApiError(error.message, 500);
      if (type === "transcript.text.done") return text.trim();
      heard += delta ?? "";
      const preview = heard.length > PREVIEW_LENGTH ? `…${heard.slice(-PREVIEW_LENGTH)}` : heard;
      this.#show("transcribing", preview || `Transcribing ${file.name}`, position / duration);
    }
    throw new Error("the stream ended early");
  }

  /** Without a `share` of the work that is done, the bar only shows activity. */
  #show(state, text = "", share = NaN) {
    byId("dictation").hidden = state === "idle";
    byId("dictation").dataset.state = state;
    setText(byId("dictation-text"), text);
    byId("retry-dictation").hidden = state !== "failed";
    byId("record").setAttribute("aria-pressed", state === "recording");
    byId("record").setAttribute("aria-disabled", state === "asking" || state === "transcribing");
    byId("record").title = state === "recording" ? "Stop and transcribe" : "Record";
    const bar = byId("dictation-progress");
    bar.hidden = state !== "transcribing";
    if (Number.isFinite(share)) bar.value = share;
    else bar.removeAttribute("value");
  }
}

function causeOf(error) {
  if (!(error instanceof ApiError)) return "the connection to the server failed";
  // A proxy's 413 has no message of ours.
  return error.status === 413 ? `it is too large (${error.message})` : error.message;
}

function clock(milliseconds) {
  const seconds = Math.floor(milliseconds / 1000);
  return `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
}
