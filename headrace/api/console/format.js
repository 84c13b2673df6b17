// Numbers and times as the page writes them. A value that is not known is a dash.

const UNKNOWN = "–";
const compact = new Intl.NumberFormat("en", {notation: "compact", maximumSignificantDigits: 3});

export const number = value => (Number.isFinite(value) ? compact.format(value) : UNKNOWN);
export const percent = share => (Number.isFinite(share) ? `${Math.round(100 * share)}%` : UNKNOWN);
export const count = (amount, noun) => `${amount} ${noun}${amount === 1 ? "" : "s"}`;
export const clock = time => new Date(time).toLocaleTimeString();

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return UNKNOWN;
  return seconds < 1 ? `${number(1000 * seconds)} ms` : `${number(seconds)} s`;
}
