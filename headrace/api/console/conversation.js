// A conversation as data. It has turns; a turn is a message with its answers; an answer is one stream.

export const VERSION = 1;

// What a stored conversation must have. A list stands for any number of its one item.
const ANSWER = {
  stream: "string", // its id, once the submission has returned
  seq: "number", // of the last event that it holds
  pieces: [{text: "string", probability: "number"}],
  reasoning: "string",
  calls: [{id: "string", name: "string", arguments: "string"}],
  replicas: ["string"],
  isStopped: "boolean", // by the user. The stream may not have ended yet
  end: "object", // null until then
};
const TURN = {id: "string", created: "number", text: "string", chosen: "number", answers: [ANSWER]};
const CONVERSATION = {id: "string", created: "number", edited: "number", settings: {}, turns: [TURN]};

export function isConversation(value) {
  if (value?.v !== VERSION || !hasShape(value, CONVERSATION)) return false;
  return value.turns.length > 0 && value.turns.every(turn => chosenAnswer(turn));
}

function hasShape(value, shape) {
  if (typeof shape === "string") return typeof value === shape;
  if (Array.isArray(shape)) return Array.isArray(value) && value.every(item => hasShape(item, shape[0]));
  return value instanceof Object && Object.entries(shape).every(([name, part]) => hasShape(value[name], part));
}

// Not crypto.randomUUID, which pages on plain HTTP lack.
const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(4)), part => part.toString(36)).join("");

export function newConversation(settings) {
  return {v: VERSION, id: newId(), created: Date.now(), edited: Date.now(), settings, turns: []};
}

export const shownTurns = conversation => conversation.turns.filter(turn => !turn.isReplaced);
export const chosenAnswer = turn => turn.answers[turn.chosen];
export const isRunning = answer => !answer.end && !answer.isStopped;
const textOf = answer => answer.pieces.map(piece => piece.text).join("");

/** `fields` are the request's own, and `system` is the system prompt or empty. */
export function addTurn(conversation, text, {system, fields}) {
  const id = newId();
  const request = {
    stream_partial_tokens: true,
    include_confidence: true,
    batch_size: 1, // so that each token has its own text to shade
    ...fields,
    messages: [...(system ? [{role: "system", content: system}] : []), ...messages(conversation, text)],
    idempotency_key: id,
  };
  const answers = Array.from({length: fields.n}, newAnswer);
  const turn = {id, created: Date.now(), text, model: fields.model, request, chosen: 0, answers};
  conversation.turns.push(turn);
  return turn;
}

function newAnswer() {
  return {stream: "", seq: -1, pieces: [], reasoning: "", calls: [], replicas: [], isStopped: false, end: null};
}

/** Turns whose chosen answer is empty are left out, so that one refused message does not spoil the rest. */
function answeredTurns(conversation) {
  return shownTurns(conversation).filter(turn => textOf(chosenAnswer(turn)) || chosenAnswer(turn).calls.length);
}

/** The tool calls whose results the next message gives. */
export function openCalls(conversation) {
  const last = answeredTurns(conversation).at(-1);
  return last ? chosenAnswer(last).calls : [];
}

function messages(conversation, nextText) {
  const all = [];
  let calls = [];
  for (const turn of answeredTurns(conversation)) {
    const answer = chosenAnswer(turn);
    all.push(...userMessages(turn.text, calls), assistantMessage(answer));
    calls = answer.calls;
  }
  return [...all, ...userMessages(nextText, calls)];
}

/** After tool calls, the text is their results: a line for each, and all the rest for the last. */
function userMessages(text, calls) {
  if (!calls.length) return [{role: "user", content: text}];
  const lines = text.split("\n");
  return calls.map((call, index) => {
    const content = index === calls.length - 1 ? lines.slice(index).join("\n") : lines[index] ?? "";
    return {role: "tool", tool_call_id: call.id, content};
  });
}

function assistantMessage(answer) {
  const message = {role: "assistant", content: textOf(answer)};
  if (answer.reasoning) message.reasoning_content = answer.reasoning;
  if (answer.calls.length) {
    message.tool_calls = answer.calls.map(({id, ...called}) => ({id, type: "function", function: called}));
  }
  return message;
}

/** docs/api.md lists the events. One that the answer already holds, from another tab, is skipped. */
export function applyEvent(answer, event) {
  if (answer.end || event.seq <= answer.seq) return;
  answer.seq = event.seq;
  if (event.text) {
    const probability = event.tokens?.at(-1)?.confidence ?? 1;
    answer.pieces.push({text: event.text, probability: Number(probability.toFixed(2))});
  }
  answer.reasoning += event.reasoning ?? "";
  for (const delta of event.tool_call_deltas ?? []) {
    answer.calls[delta.index] ??= {id: delta.id, name: delta.name, arguments: ""};
    answer.calls[delta.index].arguments += delta.arguments ?? "";
  }
  switch (event.type) {
    case "start":
      answer.seed = event.seed;
      break;
    case "placed":
      if (answer.replicas.at(-1) !== event.replica) answer.replicas.push(event.replica);
      break;
    case "end":
      answer.end = {reason: event.finish_reason, usage: event.usage, timing: event.timing};
      break;
    case "error":
      answer.end = {reason: "error", message: event.message};
  }
}

/** Takes in what another tab's copy has and this one lacks. Turns and events are only ever added. */
export function merge(own, other) {
  const isOtherNewer = other.edited > own.edited;
  if (isOtherNewer) Object.assign(own, {edited: other.edited, settings: other.settings});
  for (const otherTurn of other.turns) {
    const turn = own.turns.find(each => each.id === otherTurn.id);
    if (!turn) {
      own.turns.push(otherTurn);
      continue;
    }
    if (isOtherNewer) turn.chosen = otherTurn.chosen;
    turn.isReplaced ||= otherTurn.isReplaced;
    turn.answers.forEach((answer, index) => mergeAnswer(answer, otherTurn.answers[index]));
  }
  own.turns.sort((first, second) => first.created - second.created);
}

function mergeAnswer(own, other) {
  const shared = {stream: own.stream || other.stream, isStopped: own.isStopped || other.isStopped};
  const isOtherAhead = other.seq > own.seq || (other.seq === own.seq && !own.end);
  Object.assign(own, isOtherAhead ? other : {}, shared);
}
