// The list of chats in the panel.

import { titleOf } from "./chat.js";
import { byId, el, patch } from "./dom.js";

/** `actions` has the handlers `open` and `remove`, which take a chat's id. */
export function drawChatList(chats, openChat, actions) {
  patch(byId("chats"), chats.map((chat) => listItem(chat, chat === openChat, actions)));
}

function listItem(chat, isOpen, actions) {
  const title = titleOf(chat);
  const open = () => actions.open(chat.id);
  const remove = () => {
    if (confirm(`Delete "${title}"?`)) actions.remove(chat.id);
  };
  return el(
    "li",
    { "data-id": chat.id },
    el("button", { class: "quiet", "aria-current": isOpen, click: open }, el("span", { dir: "auto" }, title)),
    el("button", { class: "quiet", "aria-label": `Delete ${title}`, click: remove }, "×"),
  );
}
