// Runs a turn on the cluster: submits it, reads its events, and cancels the answers that were stopped.
// All three are safe to repeat, so a failure, a reload or a second tab simply does them again.

import {sleep} from "./api.js";
import {applyEvent} from "./conversation.js";
import {call} from "./session.js";

const RETRY_MS = 1000;
const SUBMIT_TIMEOUT_S = 60;
const SUBMIT_PATIENCE_MS = 600_000; // the default life of an idempotency key
const LASTING_REFUSALS = ["model_asleep", "start_failed"];

export const troubles = new WeakMap(); // by turn: why its last request failed, while it is being retried
const followed = new WeakSet(); // turns
const cancelled = new WeakSet(); // answers

/** Starts whatever the turn still needs. `onChange(isMilestone)` is called whenever the turn has changed. */
export function runTurn(turn, onChange) {
  for (const answer of turn.answers) {
    if (answer.isStopped && answer.stream && !cancelled.has(answer)) cancel(answer);
  }
  if (turn.answers.some(answer => !answer.end) && !followed.has(turn)) follow(turn, onChange);
}

async function follow(turn, onChange) {
  followed.add(turn);
  const began = Date.now();
  const openAnswers = () => turn.answers.filter(answer => !answer.end);
  while (openAnswers().length) {
    const isSubmitting = !turn.answers[0].stream;
    try {
      await (isSubmitting ? submit(turn) : poll(openAnswers()));
      troubles.delete(turn);
    } catch (error) {
      if (isSubmitting && (!mayPass(error) || Date.now() - began > SUBMIT_PATIENCE_MS)) {
        for (const answer of turn.answers) answer.end = {reason: "error", message: error.message};
      } else {
        troubles.set(turn, error.message);
      }
    }
    if (turn.answers[0].stream || !openAnswers().length) turn.request = null;
    runTurn(turn, onChange); // for answers that were stopped before they had an id
    onChange(isSubmitting || !openAnswers().length);
    if (troubles.has(turn)) await sleep(RETRY_MS);
  }
}

/** After these the streams may exist, and only a repeat with the same idempotency key gives their ids. */
function mayPass({status, code}) {
  const isRefusal = status >= 400 && status < 500 && status !== 408 && status !== 429;
  return !isRefusal && !LASTING_REFUSALS.includes(code);
}

async function submit(turn) {
  const {streams} = await call("POST", "v1/streams", {body: turn.request, timeoutS: SUBMIT_TIMEOUT_S});
  turn.answers.forEach((answer, index) => (answer.stream = streams[index]));
}

async function poll(answers) {
  const after = Object.fromEntries(answers.map(answer => [answer.stream, answer.seq]));
  const {events, ended, unknown} = await call("POST", "v1/events", {body: {after, wait_ms: 1000}});
  for (const answer of answers) {
    for (const event of events[answer.stream] ?? []) applyEvent(answer, event);
    if (unknown.includes(answer.stream) || ended.includes(answer.stream)) answer.end ??= {reason: "expired"};
  }
}

/** The poll then brings the stream's `end` event, or finds that it has expired. */
async function cancel(answer) {
  cancelled.add(answer);
  while (!answer.end) {
    try {
      return await call("DELETE", `v1/streams/${answer.stream}`);
    } catch {
      await sleep(RETRY_MS);
    }
  }
}
