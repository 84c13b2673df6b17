// Shows one turn: the message, and its answers side by side.

import {isRunning} from "./conversation.js";
import {byId, keyedList, make, setHidden, setText, showText} from "./dom.js";
import {count, duration, number, percent} from "./format.js";
import {troubles} from "./streams.js";

const ENDINGS = {
  eos: "Finished",
  stop: "Ended at a stop string",
  length: "Cut off at the token limit",
  timeout: "Cut off at the time limit",
  low_confidence: "Ended at an unlikely token",
  cancelled: "Stopped",
  expired: "The rest of this answer has expired on the server",
};

/** `actions` has `stop(answer)`, `choose(turn, answer)`, `retry(turn)` and `isLast(turn)`. */
export function turnView(turn, actions) {
  const answers = make("div", {className: "answers"});
  const showAnswers = keyedList(answers, answer => answerView(turn, answer, actions));
  const retry = make("button", {type: "button", className: "retry", onclick: () => actions.retry(turn)}, "Try again");
  const question = make("p", {className: "question", dir: "auto"}, turn.text);
  return {
    element: make("div", {className: "turn"}, question, answers, retry),
    update() {
      showAnswers(turn.answers);
      setHidden(retry, !actions.isLast(turn) || turn.answers.some(isRunning), byId("message"));
    },
  };
}

function answerView(turn, answer, actions) {
  const origin = make("p", {className: "origin soft"});
  const thoughts = make("div", {dir: "auto"});
  const reasoning = make("details", {className: "reasoning", open: true}, make("summary", {}, "Reasoning"), thoughts);
  const text = make("div", {className: "text", dir: "auto"});
  const calls = make("pre", {className: "calls"});
  const status = make("p", {role: "status"});
  const figures = make("p", {className: "figures soft"});
  const stop = make("button", {type: "button", className: "stop", onclick: () => actions.stop(answer)}, "Stop");
  const choice = make("input", {type: "radio", name: turn.id, onchange: () => actions.choose(turn, answer)});
  const chooser = make("label", {className: "check"}, choice, "Continue from this");
  const footer = make("footer", {}, make("div", {}, status, figures), chooser, stop);
  const element = make("article", {tabIndex: -1}, origin, reasoning, text, calls, footer);

  function update(_, index) {
    const isChoice = turn.answers.length > 1;
    element.ariaLabel = isChoice ? `Answer ${index + 1}` : "Answer";
    choice.checked = index === turn.chosen;
    element.classList.toggle("chosen", isChoice && choice.checked);
    setHidden(chooser, !isChoice || !actions.isLast(turn), element);
    setHidden(stop, !isRunning(answer), element);

    showText(origin, describeOrigin(turn, answer));
    reasoning.hidden = !answer.reasoning;
    const newThoughts = answer.reasoning.slice(thoughts.textContent.length);
    if (newThoughts) thoughts.append(newThoughts);
    for (const piece of answer.pieces.slice(text.childElementCount)) text.append(tokenView(piece));
    showText(calls, answer.calls.map(call => `${call.name}(${call.arguments})`).join("\n"));

    const trouble = answer.end ? undefined : troubles.get(turn);
    setText(status, describeStatus(answer, trouble));
    status.className = trouble || ["error", "expired"].includes(answer.end?.reason) ? "status error" : "status";
    showText(figures, describeFigures(answer));
  }
  return {element, update};
}

function tokenView({text, probability}) {
  const span = make("span", {title: `Probability ${percent(probability)}`}, text);
  span.style.setProperty("--doubt", 1 - probability);
  return span;
}

function describeOrigin(turn, {replicas}) {
  const [first, ...later] = replicas;
  const path = first && [`replica ${first}`, ...later].join(", moved to ");
  return [turn.model, path].filter(Boolean).join(" · ");
}

function describeStatus(answer, trouble) {
  const {end} = answer;
  if (end && answer.isStopped && !answer.stream) return ENDINGS.cancelled; // it was never accepted
  if (end?.reason === "error") return `Failed. ${end.message}`;
  if (end?.reason === "eos" && answer.calls.length) return "Called a tool";
  if (end) return ENDINGS[end.reason] ?? "Ended";
  if (answer.isStopped) return trouble ? `Stopping as soon as the server answers. ${trouble}` : "Stopping…";
  if (trouble) return `${trouble} Trying again…`;
  if (!answer.stream) return "Sending…";
  return answer.replicas.length ? "Writing…" : "Waiting for a replica…";
}

function describeFigures({end, seed}) {
  const {usage, timing} = end ?? {};
  return [
    usage && count(usage.completion_tokens, "token"),
    timing?.tokens_per_s && `${number(timing.tokens_per_s)} tokens/s`,
    timing?.first_token_ms && `first in ${duration(timing.first_token_ms / 1000)}`,
    usage?.cached_tokens && `${usage.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
    end && seed !== undefined && `seed\u00a0${seed}`,
  ].filter(Boolean).join(" · ");
}
