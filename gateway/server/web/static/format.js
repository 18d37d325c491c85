// A chat as it is stored. Each picture is there once, however many messages have it.

import { fromVersion1 } from "./upgrade.js";

const VERSION = 2;

export function encode(chat) {
  const pictures = [];
  const packed = mapImages(chat, ({ name, url }) => {
    if (!pictures.includes(url)) pictures.push(url);
    return { name, picture: pictures.indexOf(url) };
  });
  return { version: VERSION, ...packed, pictures };
}

/** Returns null for a record that is damaged, or that a later release wrote. */
export function decode(record) {
  try {
    if (isOutdated(record)) return fromVersion1(record);
    const { version, pictures, ...packed } = record;
    if (version !== VERSION) return null;
    return mapImages(packed, ({ name, picture }) => ({ name, url: pictures[picture] }));
  } catch {
    return null;
  }
}

export const isOutdated = (record) => record?.version === 1;

function mapImages(chat, convert) {
  const mapped = (message) => message && { ...message, images: message.images.map(convert) };
  const versions = chat.versions.map((version) => ({ ...version, message: mapped(version.message) }));
  const composer = { draft: mapped(chat.composer.draft), edit: mapped(chat.composer.edit) };
  return { ...chat, versions, composer };
}
