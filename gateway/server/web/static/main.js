import { Api } from "./api.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { byId } from "./dom.js";
import { Monitor } from "./monitor.js";
import { Settings } from "./settings.js";

function showPanel(open) {
  document.body.classList.toggle("panel-open", open);
  byId("show-panel").setAttribute("aria-expanded", open);
}

const api = new Api(byId("key"), () => {
  composer.warn("");
  monitor.keyChanged();
});
const settings = new Settings(() => showPanel(true));
const monitor = new Monitor(api, settings);
const composer = new Composer({
  send: (message, replaces) => conversation.send(message, replaces),
  stop: () => conversation.stop(),
  // Later, since the first change comes while the conversation is being made.
  changed: () => queueMicrotask(() => conversation.draftChanged()),
});
const conversation = new Conversation(api, settings, composer, monitor, () => showPanel(false));

byId("show-panel").addEventListener("click", () => {
  showPanel(!document.body.classList.contains("panel-open"));
});
byId("new-chat").addEventListener("click", () => {
  conversation.startAnother();
  byId("prompt").focus();
});
for (const starter of document.querySelectorAll(".starters button")) {
  starter.addEventListener("click", () => conversation.send({ text: starter.textContent, images: [] }));
}
monitor.run();
