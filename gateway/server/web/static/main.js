import { Api } from "./api.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { Dictation } from "./dictation.js";
import { byId } from "./dom.js";
import { Models } from "./models.js";
import { Monitor } from "./monitor.js";
import { Settings } from "./settings.js";
import { closeAlternatives } from "./tokens.js";

function showPanel(open) {
  document.body.classList.toggle("panel-open", open);
  byId("show-panel").setAttribute("aria-expanded", open);
}

const api = new Api(byId("key"), () => monitor.keyChanged());
const settings = new Settings({
  reveal: () => showPanel(true),
  changed: (name, value) => conversation.settingChanged(name, value),
});
const models = new Models(api, ({ chat, speech }) => {
  settings.offer(chat, speech);
  composer.offer({ chats: chat.length > 0, hears: speech.length > 0 });
});
const monitor = new Monitor(api, settings, models);
const dictation = new Dictation(api, settings, (text) => composer.append(text));
const composer = new Composer({
  send: (message, editedId) => conversation.send(message, editedId),
  stop: () => conversation.stop(),
  transcribe: (file) => dictation.add(file),
  changed: (state) => conversation.composerChanged(state),
});
const conversation = new Conversation(api, settings, composer, monitor, () => showPanel(false));

// One press does one thing. Stopping comes last, since it cannot be undone.
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing || event.repeat) return;
  if (closeAlternatives()) return;
  if (dictation.cancel()) return;
  if (composer.cancelEdit()) return;
  conversation.stop();
});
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
