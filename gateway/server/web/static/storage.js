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
        // First, so that a failure leaves nothing stale.
        window[area].removeItem(key);
        window[area].setItem(key, JSON.stringify(value));
        return true;
      } catch {
        return false;
      }
    },
  };
}

export const savedSettings = shelf("localStorage", "settings");
// These two end with the tab.
export const savedTurns = shelf("sessionStorage", "turns");
export const savedKey = shelf("sessionStorage", "key");
