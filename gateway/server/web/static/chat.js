// A chat as plain data.
//
// Each time that a message is sent makes a version: the message, its reply, and the id of the
// version that it follows. Versions with one parent make a turn, which shows one of them.

import { randomId } from "./generation.js";

/** The parent of the first turn's versions. */
export const START = "start";
const TITLE_LENGTH = 80;

export const emptyMessage = () => ({ text: "", images: [] });

export function newChat(settings) {
  return {
    id: randomId(),
    changed: Date.now(),
    versions: [],
    settings,
    // The id of each turn's shown version, by its parent's.
    shown: {},
    // An `edit` is a message, with the `id` of the version that it began as.
    composer: { draft: emptyMessage(), edit: null },
    // When each value in those three was set. Between two tabs, the later one counts.
    stamps: {},
  };
}

/** Sets a value in `settings`, `shown` or `composer`. */
export function assign(chat, group, key, value) {
  if (JSON.stringify(chat[group][key]) === JSON.stringify(value)) return;
  const path = `${group}/${key}`;
  chat[group][key] = value;
  chat.stamps[path] = Math.max(Date.now(), (chat.stamps[path] ?? 0) + 1);
}

export const versionById = (chat, id) => chat.versions.find((version) => version.id === id);

export const versionsAfter = (chat, parent) => chat.versions.filter((version) => version.parent === parent);

/** Returns the shown version of each turn, from the first to the last. */
export function shownVersions(chat) {
  const shown = [];
  let version = versionById(chat, chat.shown[START]);
  while (version) {
    shown.push(version);
    version = versionById(chat, chat.shown[version.id]);
  }
  return shown;
}

/** Returns the versions that lead to this one, from the first on. */
export function versionsBefore(chat, version) {
  const earlier = [];
  for (let each = versionById(chat, version.parent); each; each = versionById(chat, each.parent)) {
    earlier.unshift(each);
  }
  return earlier;
}

/** Shows a version, with those that lead to it. */
export function choose(chat, version) {
  for (const { id, parent } of [...versionsBefore(chat, version), version]) assign(chat, "shown", parent, id);
}

/** Returns "" for a chat with nothing in it. */
export function titleOf(chat) {
  const [first] = shownVersions(chat);
  const { text, images } = first?.message ?? chat.composer.draft;
  const title = text.trim().slice(0, TITLE_LENGTH) || images[0]?.name;
  if (title) return title;
  return first ? "Untitled" : "";
}
