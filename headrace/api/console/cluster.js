// Shows the monitor's state: the cluster view, and the health line and outage banner above both views.

import {chartView} from "./chart.js";
import {byId, keyedList, make, setText, showText} from "./dom.js";
import {clock, count, duration, number, percent} from "./format.js";
import {streamCounts, sum} from "./monitor.js";

const CHARTS = [
  {title: "Tokens per second", lines: {outputRate: "Output", promptRate: "Prompt"}, format: number, leastTop: 10},
  {title: "Streams", lines: {running: "Running", waiting: "Waiting"}, format: number, leastTop: 2},
  {
    title: "Time to first token",
    lines: {firstTokenMedian: "Median", firstTokenTail: "p95"},
    format: duration,
    leastTop: 0.01,
  },
  {
    title: "Time between tokens",
    lines: {nextTokenMedian: "Median", nextTokenTail: "p95"},
    format: duration,
    leastTop: 0.01,
  },
];

// What a column shows of its row. A replica that is gone has no load.
const whileUp = cell => replica => (replica.goneAt ? "–" : cell(replica));
const REPLICA_COLUMNS = {
  Replica: replica => replica.id,
  Model: replica => replica.model,
  State: describeReplica,
  Role: replica => replica.role,
  "Back end": replica => `${replica.backend} ${replica.variant} ${replica.dtype}`,
  Running: whileUp(replica => replica.running),
  Waiting: whileUp(replica => replica.queued),
  "KV cache used": whileUp(replica => percent(replica.kv_used_tokens / replica.kv_cache_tokens)),
  "Cache hits": whileUp(replica => percent(replica.cached_tokens / replica.prompt_tokens)),
};
const MODEL_COLUMNS = {
  Model: model => model.name,
  State: model => inWords(model.state),
  Replicas: model => model.replicas,
  Running: model => model.running,
  Waiting: model => model.waiting,
  Context: model => model.max_model_len ?? "–",
  Weights: model => model.weight_version,
  Adapters: model => model.adapters.join(", ") || "–",
};

const charts = CHARTS.map(chartView);
byId("charts").append(...charts.map(chart => chart.element));
const showTiles = keyedList(byId("tiles"), tileView, tile => tile.label);
const showReplicas = tableView(byId("replicas"), REPLICA_COLUMNS, replica => replica.id);
const showModels = tableView(byId("models"), MODEL_COLUMNS, model => model.name);
const showEvents = keyedList(byId("events"), ({time, text, isBad}) => ({
  element: make("li", {className: isBad ? "error" : ""}, make("time", {className: "soft"}, clock(time)), text),
}));

export function showCluster(state) {
  showHealth(state);
  showEvents(state.events);
  for (const chart of charts) chart.update(state.points);
  if (!state.cluster) return;
  const {replicas, models} = state.cluster;
  showText(byId("no-metrics"), state.metricsProblem && `Throughput and latency need /metrics. ${state.metricsProblem}`);
  showTiles(tiles(state));
  showReplicas([...replicas, ...state.gone.values()].sort((first, second) => first.id.localeCompare(second.id)));
  showModels(models.map(model => {
    const own = replicas.filter(replica => replica.model === model.name);
    return {...model, ...streamCounts(model.queued, own)};
  }));
}

const inWords = state => state.replaceAll("_", " ");

function describeReplica(replica) {
  return replica.goneAt ? `gone at ${clock(replica.goneAt)}` : inWords(replica.state);
}

function showHealth({cluster, updated, problem, gone}) {
  const since = updated ? ` Nothing here has been updated since ${clock(updated)}.` : "";
  showText(byId("outage"), problem && `${problem}${since} Trying again.`);
  byId("cluster").classList.toggle("stale", Boolean(problem));
  document.title = problem ? "No answer · Headrace" : "Headrace";
  if (problem) return setHealth("bad", "No answer");
  const numServing = cluster.replicas.filter(replica => replica.state === "serving").length;
  const serving = numServing ? `${count(numServing, "replica")} serving` : "No replica is serving";
  setHealth(numServing && !gone.size ? "good" : "warning", gone.size ? `${serving}, ${gone.size} gone` : serving);
}

function setHealth(level, text) {
  byId("health").className = level;
  setText(byId("health"), text);
}

function tiles({cluster: {router, replicas}}) {
  const {running, waiting, onReplicas} = streamCounts(router.queued, replicas);
  const capacity = sum(replicas, "kv_cache_tokens");
  const hitRate = sum(replicas, "cached_tokens") / sum(replicas, "prompt_tokens");
  return [
    {label: "Running", value: running, note: `streams, with room for ${router.places}`},
    {label: "Waiting", value: waiting, note: `${router.queued} at the router, ${onReplicas} on replicas`},
    {label: "KV cache used", value: percent(sum(replicas, "kv_used_tokens") / capacity), note: `of ${number(capacity)} tokens`},
    {label: "Cache hits", value: percent(hitRate), note: "of prompt tokens so far"},
  ];
}

function tileView({label}) {
  const [value, note] = [make("p", {className: "value"}), make("p", {className: "soft"})];
  return {
    element: make("div", {className: "panel"}, make("h2", {}, label), value, note),
    update(tile) {
      setText(value, tile.value);
      setText(note, tile.note);
    },
  };
}

/** Each cell carries its column's name, which a narrow screen shows beside it. */
function tableView(table, columns, keyOf) {
  const names = Object.keys(columns);
  table.createTHead().append(make("tr", {}, ...names.map(name => make("th", {scope: "col"}, name))));
  return keyedList(table.createTBody(), () => {
    const element = make("tr");
    for (const name of names) element.insertCell().dataset.column = name;
    function update(row) {
      element.className = row.goneAt ? "error" : "";
      names.forEach((name, index) => setText(element.cells[index], columns[name](row)));
    }
    return {element, update};
  }, keyOf);
}
