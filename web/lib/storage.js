// What this browser keeps between visits. A browser may refuse, and the page then forgets.

/** @template T @param {string} name @param {T} fallback @returns {T} */
export function recall(name, fallback) {
  try {
    return JSON.parse(localStorage.getItem(`gesso.${name}`) ?? "null") ?? fallback;
  } catch {
    return fallback;
  }
}

/** @param {string} name @param {unknown} value */
export function remember(name, value) {
  try {
    localStorage.setItem(`gesso.${name}`, JSON.stringify(value));
  } catch {
    // The setting still holds until the page is closed.
  }
}
