// Turns the counters and histograms of /metrics into rates and quantiles.

export const OUTPUT_TOKENS = "vllm:generation_tokens_total";
export const PROMPT_TOKENS = "vllm:prompt_tokens_total";
export const FIRST_TOKEN = "vllm:time_to_first_token_seconds_bucket";
export const NEXT_TOKEN = "vllm:inter_token_latency_seconds_bucket";
export const MOVES = "headrace:migrations_total";

const WANTED = [OUTPUT_TOKENS, PROMPT_TOKENS, FIRST_TOKEN, NEXT_TOKEN, MOVES];
const SAMPLE = new RegExp(`^((${WANTED.join("|")})(?:\\{.*\\})?) (\\S+)$`, "gm");
const UPPER_BOUND = /[{,]le="([^"]+)"/;

export class Counters {
  #last = new Map(); // each series' value, by its name with its labels

  /**
   * What each counter has gained since the last call, as `{name, upperBound, gain}`.
   * Series are compared one by one, since a sum would fall when a replica goes.
   */
  gains(text) {
    const [before, gains] = [this.#last, []];
    this.#last = new Map();
    for (const [, series, name, written] of text.matchAll(SAMPLE)) {
      const value = Number(written);
      const previous = before.get(series) ?? value;
      // A new router counts moves from zero, and gives a replica's counters as zero until it has its report.
      const hasRestarted = name === MOVES && value < previous;
      const gain = hasRestarted ? value : value - previous;
      this.#last.set(series, hasRestarted ? value : Math.max(value, previous));
      const bound = series.match(UPPER_BOUND)?.[1];
      const upperBound = bound === "+Inf" ? Infinity : Number(bound);
      if (gain > 0 || bound) gains.push({name, upperBound, gain: Math.max(gain, 0)});
    }
    return gains;
  }
}

export function total(gains, name) {
  return gains.reduce((sum, each) => sum + (each.name === name ? each.gain : 0), 0);
}

/** Interpolates within a bucket, as Prometheus does. NaN if nothing was observed. */
export function quantile(gains, name, share) {
  const counts = new Map(); // cumulative, by upper bound
  for (const each of gains) {
    if (each.name === name) counts.set(each.upperBound, (counts.get(each.upperBound) ?? 0) + each.gain);
  }
  const rank = share * counts.get(Infinity);
  if (!rank) return NaN;
  let [lowerBound, below] = [0, 0];
  for (const [upperBound, upTo] of [...counts].sort(([first], [second]) => first - second)) {
    if (upperBound === Infinity) break;
    if (upTo >= rank) return lowerBound + ((upperBound - lowerBound) * (rank - below)) / (upTo - below);
    [lowerBound, below] = [upperBound, upTo];
  }
  return lowerBound;
}
