// The settings form. A conversation keeps its values as they were typed.

import {parseJson} from "./api.js";
import {byId, keyedList, make, setText} from "./dom.js";

const OWN_FIELDS = ["messages", "prompt", "n", "idempotency_key"];
const form = byId("settings");
const inputs = [...form.elements].filter(input => input.name);
const valueName = input => (input.type === "checkbox" ? "checked" : "value");

let servedModels = [];
const showModelOptions = keyedList(form.model, name => {
  const element = make("option", {value: name});
  const isMissing = () => servedModels.length && !servedModels.includes(name);
  return {element, update: () => setText(element, isMissing() ? `${name} (not served)` : name)};
});

export function onSettingsChange(listener) {
  form.oninput = listener;
  form.onsubmit = event => event.preventDefault();
}

export function readSettings() {
  return Object.fromEntries(inputs.map(input => [input.name, input[valueName(input)]]));
}

export function writeSettings(settings) {
  if (settings.model) listModels(settings.model);
  for (const input of inputs) {
    const value = settings[input.name];
    if (value === undefined || (input === form.model && !value)) continue;
    if (input[valueName(input)] !== value) input[valueName(input)] = value;
  }
}

/** `models` are those of /v1/cluster. */
export function offerModels(models) {
  const present = models.filter(model => !["starting", "leaving"].includes(model.state));
  servedModels = present.flatMap(model => [model.name, ...model.adapters]);
  listModels(form.model.value);
}

/** A chosen model that is gone stays in the list, so that no other answers in its place. */
function listModels(chosen) {
  showModelOptions([...new Set([...servedModels, chosen])].filter(Boolean));
  if (chosen && form.model.value !== chosen) form.model.value = chosen;
}

/** The system prompt and the request's fields. Null if a setting is wrong, which the form then points at. */
export function requestSettings() {
  const extra = parseJson(form.extra.value.trim() || "{}");
  form.extra.setCustomValidity(problemWith(extra));
  const invalid = inputs.find(input => !input.validity.valid);
  if (invalid) {
    byId("tuning").open = true;
    byId("more").open ||= byId("more").contains(invalid);
    invalid.reportValidity();
    return null;
  }
  const fields = {};
  for (const input of inputs) {
    if (input.type === "number" && input.value) fields[input.name] = input.valueAsNumber;
    if (input.type === "select-one" && input.value) fields[input.name] = input.value;
  }
  if (form.stop.value) fields.stop = form.stop.value.split("\n").filter(Boolean);
  return {system: form.system.value.trim(), fields: {...fields, ...extra}};
}

function problemWith(extra) {
  if (!(extra instanceof Object) || Array.isArray(extra)) return 'This must be a JSON object, such as {"min_tokens": 5}.';
  const taken = OWN_FIELDS.find(name => name in extra);
  return taken ? `The console sets "${taken}" itself.` : "";
}
