// Polls the cluster, and keeps what the page has seen of it: points for the charts, lost replicas and events.

import {sleep} from "./api.js";
import {count} from "./format.js";
import {Counters, FIRST_TOKEN, MOVES, NEXT_TOKEN, OUTPUT_TOKENS, PROMPT_TOKENS, quantile, total} from "./metrics.js";
import {call} from "./session.js";

const INTERVAL_MS = 2000;
const TIMEOUT_S = 5;
const WINDOW_MS = 10_000; // of rates and quantiles
const HISTORY_MS = 600_000;
const MAX_EVENTS = 50;

const state = {
  cluster: null, // the last reply of /v1/cluster
  updated: null, // its time
  problem: "", // why there is no newer one
  metricsProblem: "",
  points: [],
  gone: new Map(), // by id: replicas that were up, each with the time `goneAt`
  events: [], // newest first
};
const counters = new Counters();
let intervals = []; // between the polls of /metrics in the window: {start, end, gains}
let metricsTime = null;

/** Calls `show(state)` after each poll, for ever. */
export async function watchCluster(show) {
  for (;;) {
    const [cluster, metrics] = await Promise.allSettled([
      call("GET", "v1/cluster", {timeoutS: TIMEOUT_S}),
      call("GET", "metrics", {timeoutS: TIMEOUT_S, asText: true}),
    ]);
    const now = Date.now();
    if (cluster.reason) noteFailure(cluster.reason.message, now);
    else noteCluster(cluster.value, metrics, now);
    state.points = state.points.filter(point => now - point.time < HISTORY_MS);
    for (const [id, replica] of state.gone) if (now - replica.goneAt > HISTORY_MS) state.gone.delete(id);
    show(state);
    await sleep(INTERVAL_MS);
  }
}

/** A stream waits at the router for a replica, and then on that replica for room in its batch or cache. */
export function streamCounts(queuedAtRouter, replicas) {
  const decoders = replicas.filter(replica => replica.role !== "prefill"); // a prefill's stream is on one too
  const onReplicas = sum(decoders, "queued");
  return {running: sum(decoders, "running"), waiting: queuedAtRouter + onReplicas, onReplicas};
}

export const sum = (items, field) => items.reduce((all, item) => all + item[field], 0);

function addEvent(time, text, isBad = false) {
  state.events = [{time, text, isBad}, ...state.events].slice(0, MAX_EVENTS);
}

function noteFailure(problem, now) {
  if (!state.problem) addEvent(now, `Contact was lost. ${problem}`, true);
  state.problem = problem;
  state.points.push({time: now}); // a gap in every line
}

function noteCluster(cluster, metrics, now) {
  if (state.problem) addEvent(now, "The cluster answers again.");
  if (state.cluster) noteChanges(state.cluster, cluster, now);
  Object.assign(state, {cluster, updated: now, problem: "", metricsProblem: metrics.reason?.message ?? ""});
  const rates = metrics.reason ? {} : noteMetrics(metrics.value, now);
  state.points.push({time: now, ...streamCounts(cluster.router.queued, cluster.replicas), ...rates});
}

function noteChanges(before, after, now) {
  const missingFrom = (cluster, replicas) => {
    const ids = new Set(cluster.replicas.map(replica => replica.id));
    return replicas.filter(replica => !ids.has(replica.id));
  };
  if (before.router.pid !== after.router.pid || before.router.node !== after.router.node) {
    addEvent(now, "Another router has taken over.", true);
  }
  for (const replica of missingFrom(after, before.replicas)) {
    state.gone.set(replica.id, {...replica, goneAt: now});
    addEvent(now, `Replica ${replica.id} of ${replica.model} is gone: it died, hangs or was removed.`, true);
  }
  for (const replica of missingFrom(before, after.replicas)) {
    const wasGone = state.gone.delete(replica.id);
    addEvent(now, `Replica ${replica.id} of ${replica.model} ${wasGone ? "is back" : "has joined"}.`);
  }
}

function noteMetrics(text, now) {
  const latest = {start: metricsTime, end: now, gains: counters.gains(text)};
  metricsTime = now;
  if (latest.start === null) return {};
  const moves = total(latest.gains, MOVES);
  if (moves) addEvent(now, `${count(moves, "stream")} moved off a replica that is gone.`, true);

  intervals = [...intervals.filter(interval => now - interval.end < WINDOW_MS), latest];
  const gains = intervals.flatMap(interval => interval.gains);
  const seconds = (now - intervals[0].start) / 1000;
  return {
    outputRate: total(gains, OUTPUT_TOKENS) / seconds,
    promptRate: total(gains, PROMPT_TOKENS) / seconds,
    firstTokenMedian: quantile(gains, FIRST_TOKEN, 0.5),
    firstTokenTail: quantile(gains, FIRST_TOKEN, 0.95),
    nextTokenMedian: quantile(gains, NEXT_TOKEN, 0.5),
    nextTokenTail: quantile(gains, NEXT_TOKEN, 0.95),
  };
}
