// Reads what earlier releases stored. Every tab gets the same chat from the same record.

import { emptyMessage, newChat, START } from "./chat.js";
import { sharedSettings } from "./storage.js";

/** Version 1 had a list of turns. Each is put after the version that the turn before it showed. */
export function fromVersion1({ id, changed, turns, draft }) {
  const chat = { ...newChat(sharedSettings.read({})), id, changed };
  let parent = START;
  for (const turn of turns) {
    const ids = turn.versions.map(({ reply }) => reply.session);
    turn.versions.forEach(({ message, reply }, index) => {
      const standIn = index === ids.length - 1 ? ids[turn.standIn] : undefined;
      chat.versions.push({ id: ids[index], parent, standIn, message, reply });
    });
    chat.shown[parent] = ids[turn.shown];
    chat.stamps[`shown/${parent}`] = changed;
    chat.settings.model = turn.versions[turn.shown].reply.model ?? chat.settings.model;
    parent = ids[turn.shown];
  }

  const typed = { text: draft.text, images: draft.images };
  if (draft.editing && turns.length) chat.composer.edit = { id: parent, ...typed, isRevised: true };
  else chat.composer.draft = typed;
  chat.stamps["composer/draft"] = changed;
  chat.stamps["composer/edit"] = changed;
  return chat;
}

/** Before version 1, a tab kept one conversation, with one version of each turn. */
export function fromTabTurns(versions) {
  const turns = versions.map((version) => ({ versions: [version], shown: 0 }));
  return fromVersion1({ id: versions[0].reply.session, changed: Date.now(), turns, draft: emptyMessage() });
}
