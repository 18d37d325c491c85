// A browser may forbid storage or run out of it; the page works on without.

/** One JSON value in localStorage or sessionStorage. */
function storedValue(area, name) {
  const key = `tidemill.${name}`;
  return {
    read(fallback) {
      try {
        return JSON.parse(window[area].getItem(key)) ?? fallback;
      } catch {
        return fallback;
      }
    },
    /** False if the value could not be kept. */
    write(value) {
      try {
        window[area].setItem(key, JSON.stringify(value));
        return true;
      } catch {
        return false;
      }
    },
    remove() {
      try {
        window[area].removeItem(key);
      } catch {}
    },
  };
}

// What a new chat begins with.
export const savedDefaults = storedValue("localStorage", "defaults");
// Chats of version 1 had these in common. They are never written, so each of those keeps them.
export const sharedSettings = storedValue("localStorage", "settings");
// Apart, so that tabs do not overwrite each other's.
export const savedChat = (id) => storedValue("localStorage", `chat.${id}`);

export function savedChatIds() {
  try {
    const prefix = "tidemill.chat.";
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(prefix));
    return keys.map((key) => key.slice(prefix.length));
  } catch {
    return [];
  }
}

// These end with the tab.
export const openChat = storedValue("sessionStorage", "chat");
export const busyChatIds = storedValue("sessionStorage", "busy");
export const savedTurns = storedValue("sessionStorage", "turns");
export const savedKey = storedValue("sessionStorage", "key");
