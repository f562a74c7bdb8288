// Numbers and times, for people.

/** @param {number} value */
export const number = (value) =>
  value && Math.abs(value) < 0.01 ? value.toExponential(1) : value.toLocaleString(
    undefined,
    Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 },
  );

/** @param {number} amount @param {string} noun */
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** @param {number} amount */
export function bytes(amount) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(amount, 1)) / 3));
  return `${number(amount / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** @param {number} ms since 1970 */
export const dateTime = (ms) => new Date(ms).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/** "Today", "Yesterday", or the month. @param {number} ms since 1970 */
export function period(ms) {
  const days = Math.round((new Date().setHours(0, 0, 0, 0) - new Date(ms).setHours(0, 0, 0, 0)) / 86_400_000);
  if (days < 7) return days < 1 ? "Today" : days < 2 ? "Yesterday" : "The last week";
  return new Date(ms).toLocaleDateString(undefined, { month: "long", year: "numeric" });
}

/** @param {number} seconds */
export const duration = (seconds) =>
  seconds < 90
    ? count(Math.ceil(seconds), "second")
    : seconds < 5400
    ? count(Math.round(seconds / 60), "minute")
    : count(Math.round(seconds / 360) / 10, "hour");

/** The last part of a repository's id or a path. @param {string} name */
export const shortName = (name) => name.split("/").filter(Boolean).at(-1) ?? name;
