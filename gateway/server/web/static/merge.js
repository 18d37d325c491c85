// Joins two tabs' copies of a chat, so that neither undoes the other's work.

import { versionById } from "./chat.js";

// A tab that lost its connection must not spoil a reply that another tab got whole.
const WORST_TO_BEST = ["streaming", "failed", "stopped", "done"];

/** Adds to `chat` what is newer in `other`, and returns whether anything was. */
export function merge(chat, other, isArriving = () => false) {
  let hasChanged = false;
  for (const theirs of other.versions) {
    const ours = versionById(chat, theirs.id);
    if (!ours) {
      chat.versions.push(theirs);
      hasChanged = true;
    } else if (!isArriving(ours.reply) && supersedes(theirs.reply, ours.reply)) {
      ours.reply = theirs.reply;
      hasChanged = true;
    }
  }
  for (const [path, stamp] of Object.entries(other.stamps)) {
    if (stamp <= (chat.stamps[path] ?? 0)) continue;
    const [group, key] = path.split("/");
    chat[group][key] = other[group][key];
    chat.stamps[path] = stamp;
    hasChanged = true;
  }
  chat.changed = Math.max(chat.changed, other.changed);
  return hasChanged;
}

function supersedes(reply, other) {
  const laterAttempts = (reply.attempt ?? 0) - (other.attempt ?? 0);
  if (laterAttempts) return laterAttempts > 0;
  return WORST_TO_BEST.indexOf(reply.state) > WORST_TO_BEST.indexOf(other.state);
}
