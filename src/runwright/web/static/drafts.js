// What a person has typed and the server doesn't have yet. It outlasts the tab and the sign-in.

const PREFIX = `draft ${document.body.dataset.user} `;
const KEPT_MS = 7 * 24 * 3600 * 1000;

const stored = () => Object.keys(localStorage).filter((name) => name.startsWith(PREFIX));

export const drafts = {
  get: (key) => JSON.parse(localStorage.getItem(PREFIX + key))?.value,
  keys: () => stored().map((name) => name.slice(PREFIX.length)),
  drop: (key) => localStorage.removeItem(PREFIX + key),
  dropAll: () => stored().forEach((name) => localStorage.removeItem(name)),

  /** Whether the browser had room for it. */
  keep(key, value) {
    try {
      localStorage.setItem(PREFIX + key, JSON.stringify({ value, until: Date.now() + KEPT_MS }));
      return true;
    } catch {
      return false;
    }
  },
};

for (const name of stored()) if (JSON.parse(localStorage.getItem(name)).until < Date.now()) localStorage.removeItem(name);
