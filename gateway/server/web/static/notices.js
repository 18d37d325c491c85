// Problems that belong to no turn. They stand above both the chat and the panel, as a phone shows only one.

import { byId, el, patch } from "./dom.js";

const textByCause = new Map();

/** Shows a cause's text, until that cause is given an empty one. */
export function notify(cause, text) {
  if (text) textByCause.set(cause, text);
  else textByCause.delete(cause);
  byId("notices").hidden = textByCause.size === 0;
  patch(byId("notices"), [...textByCause.values()].map((each) => el("p", {}, each)));
}
