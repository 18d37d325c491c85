// A browser may forbid storage or run out of it; the page works on without.

function shelf(area, name) {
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
      return true;
    },
  };
}

export const savedSettings = shelf("localStorage", "settings");
// Apart, so that tabs do not overwrite each other's.
export const savedChat = (id) => shelf("localStorage", `chat.${id}`);

export function savedChatIds() {
  try {
    return Object.keys(localStorage).flatMap((key) => key.match(/^tidemill\.chat\.(.+)/)?.[1] ?? []);
  } catch {
    return [];
  }
}

// These end with the tab.
export const openChat = shelf("sessionStorage", "chat");
export const savedTurns = shelf("sessionStorage", "turns");
export const savedKey = shelf("sessionStorage", "key");
