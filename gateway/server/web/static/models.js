// The served models, and what each of them is for.

// Ollama's word for each task.
const CAPABILITIES = { generate: "completion", embed: "embedding", transcribe: "audio" };
const SPEECH_NAMES = /whisper|transcribe/i;

export class Models {
  #api;
  #changed;
  #listed = [];
  // By id, the tasks of the models that the list does not tell them for. Null while unknown.
  #described = new Map();

  /** `changed` takes the names to offer for `chat` and for `speech`. */
  constructor(api, changed) {
    this.#api = api;
    this.#changed = changed;
  }

  async list(signal) {
    const response = await this.#api.request("v1/models", { signal });
    this.#listed = (await response.json()).data;
    this.#offer();
    this.#describeUnloaded();
  }

  /** Tells from the models in the server's health whether the list has changed. */
  isOutdated(health) {
    const hasChanged = ({ id, tasks }) => !health[id] || (!tasks && health[id].status === "ready");
    return Object.keys(health).length !== this.#listed.length || this.#listed.some(hasChanged);
  }

  /** Asks what the local models are that have never been loaded. That loads none of them. */
  async #describeUnloaded() {
    for (const { id, tasks, resumable: isLocal } of this.#listed) {
      if (tasks || !isLocal || this.#described.has(id)) continue;
      this.#described.set(id, null);
      try {
        const response = await this.#api.request("api/show", { method: "POST", body: JSON.stringify({ model: id }) });
        const { capabilities } = await response.json();
        this.#described.set(id, Object.keys(CAPABILITIES).filter((task) => capabilities.includes(CAPABILITIES[task])));
        this.#offer();
      } catch {
        // It stays on offer for chat, and the next list asks again.
        this.#described.delete(id);
      }
    }
  }

  #tasksOf({ id, tasks }) {
    // An upstream's model is listed with every task, since the server cannot tell.
    const isUpstream = tasks?.includes("generate") && tasks.includes("transcribe");
    if (isUpstream) return SPEECH_NAMES.test(id) ? ["transcribe"] : ["generate"];
    return tasks ?? this.#described.get(id) ?? ["generate"];
  }

  #offer() {
    const able = (task) => this.#listed.filter((model) => this.#tasksOf(model).includes(task)).map(({ id }) => id);
    const chat = able("generate");
    const speech = able("transcribe");
    // Where nothing here can be used, the server's own refusal says best why.
    const isUsable = chat.length > 0 || speech.length > 0;
    this.#changed({ chat: isUsable ? chat : this.#listed.map(({ id }) => id), speech });
  }
}
