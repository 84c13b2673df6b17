// The chat view: the list of conversations, the one that is open, and what the user can do to them.

import {addTurn, chosenAnswer, isRunning, newConversation, openCalls, shownTurns} from "./conversation.js";
import {byId, keyedList, make, setHidden, setText} from "./dom.js";
import {count} from "./format.js";
import {onSettingsChange, readSettings, requestSettings, writeSettings} from "./settings.js";
import {Store} from "./store.js";
import {runTurn} from "./streams.js";
import {turnView} from "./turn.js";

const FOLLOW_WITHIN_PX = 60; // of the page's end, where new text keeps it scrolled
const isWide = matchMedia("(min-width: 60rem)"); // as in style.css
const message = byId("message");

let store;
let current; // the open conversation. It is stored from its first turn on

const turnActions = {
  isLast: turn => turn === shownTurns(current).at(-1),
  stop(answer) {
    answer.isStopped = true;
    commit();
  },
  choose(turn, answer) {
    turn.chosen = turn.answers.indexOf(answer);
    current.edited = Date.now();
    commit();
  },
  retry(turn) {
    const settings = requestSettings();
    if (!settings) return;
    turn.isReplaced = true;
    ask(turn.text, settings);
  },
};
const showTurns = keyedList(byId("turns"), turn => turnView(turn, turnActions));
const showList = keyedList(byId("conversations"), listItem);

export function startChat(tenant) {
  store = new Store(tenant, refresh);
  current = newConversation(readSettings());

  const unfoldSides = () => (byId("history").open = byId("tuning").open = isWide.matches);
  isWide.onchange = unfoldSides;
  unfoldSides();
  onSettingsChange(() => {
    Object.assign(current, {settings: readSettings(), edited: Date.now()});
    commit();
  });
  byId("composer").onsubmit = event => {
    event.preventDefault();
    send();
  };
  message.onkeydown = event => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  };
  byId("stop-all").onclick = () => {
    for (const answer of runningAnswers()) answer.isStopped = true;
    commit();
  };
  byId("new").onclick = () => {
    history.pushState(null, "", addressOf("#chat"));
    showConversation();
    message.focus();
  };
  byId("delete-unreadable").onclick = () => {
    store.deleteUnreadable();
    refresh();
  };
  refresh();
}

/** Without a known id it shows a new conversation, which keeps the settings. */
export function showConversation(id) {
  current = store.conversations.get(id) ?? newConversation(readSettings());
  if (!isWide.matches) byId("history").open = false;
  refresh();
  scrollToEnd();
}

const addressOf = hash => new URL(hash, document.URL);
const hashOf = conversation => (conversation.turns.length ? `#chat/${conversation.id}` : "#chat");
const scrollToEnd = () => scrollTo(0, document.documentElement.scrollHeight);
const runningAnswers = () => shownTurns(current).flatMap(turn => turn.answers).filter(isRunning);

function isAnswering() {
  const last = shownTurns(current).at(-1);
  return Boolean(last) && isRunning(chosenAnswer(last));
}

function send() {
  if (!message.value.trim() || isAnswering()) return;
  const settings = requestSettings();
  if (!settings) return;
  ask(message.value, settings);
  message.value = "";
}

function ask(text, settings) {
  Object.assign(current, {settings: readSettings(), edited: Date.now()});
  addTurn(current, text, settings);
  store.add(current); // before it is sent, so that a reload can repeat the submission
  history.replaceState(null, "", addressOf(hashOf(current)));
  message.focus();
  refresh();
  scrollToEnd();
}

function remove(conversation) {
  if (!confirm(`Delete “${titleOf(conversation)}”?`)) return;
  for (const turn of conversation.turns) {
    for (const answer of turn.answers) answer.isStopped = true;
    run(conversation, turn);
  }
  store.delete(conversation);
  byId("new").focus();
  refresh();
}

function commit() {
  store.save(current);
  refresh();
}

function run(conversation, turn) {
  runTurn(turn, isMilestone => {
    if (isMilestone) store.save(conversation);
    else store.saveSoon(conversation);
    render();
  });
}

/** Brings the streams and the page in line with the conversations. */
function refresh() {
  for (const conversation of store.conversations.values()) {
    for (const turn of conversation.turns) run(conversation, turn);
  }
  const wasDeleted = current.turns.length && !store.conversations.has(current.id);
  if (wasDeleted) current = newConversation(readSettings());
  writeSettings(current.settings);
  render();
}

function render() {
  const page = document.documentElement;
  const isAtEnd = !byId("chat").hidden && page.scrollHeight - scrollY - innerHeight < FOLLOW_WITHIN_PX;
  const heightBefore = page.scrollHeight;

  showList([...store.conversations.values()].sort((first, second) => second.created - first.created));
  showTurns(shownTurns(current));
  byId("chat").classList.toggle("shaded", current.settings.shade !== false);
  byId("to-chat").setAttribute("href", hashOf(current));
  byId("empty").hidden = current.turns.length > 0;
  byId("send").ariaDisabled = String(isAnswering()); // `disabled` would drop the focus
  const numRunning = runningAnswers().length;
  setHidden(byId("stop-all"), !numRunning, message); // an answer's own Stop moves as its text grows
  setText(byId("stop-all"), numRunning > 1 ? "Stop all" : "Stop");
  setText(byId("hint"), describeNextMessage());

  byId("unsaved").hidden = !store.unsaved.size;
  setHidden(byId("unreadable"), !store.unreadable.size, message);
  const unreadable = count(store.unreadable.size, "stored conversation");
  setText(byId("unreadable-text"), `${unreadable} cannot be read: damaged, or saved by a newer version.`);

  if (isAtEnd && page.scrollHeight > heightBefore) scrollToEnd();
}

function describeNextMessage() {
  if (isAnswering()) return "To send again, wait for the answer or stop it.";
  const names = openCalls(current).map(call => call.name);
  if (names.length > 1) return `Your next message gives the results of ${names.join(", ")}: one line for each.`;
  return names.length ? `Your next message is the result of ${names[0]}.` : "";
}

const titleOf = conversation => [...conversation.turns[0].text.trim().slice(0, 120)].slice(0, 60).join("");

function listItem(conversation) {
  const title = titleOf(conversation);
  const link = make("a", {href: hashOf(conversation), title, dir: "auto"}, title);
  const button = make("button", {type: "button", ariaLabel: `Delete ${title}`, title: "Delete"}, "×");
  button.onclick = () => remove(conversation);
  link.onclick = () => isWide.matches || byId("history").querySelector("summary").focus(); // the list folds
  return {
    element: make("li", {}, link, button),
    update: () => (link.ariaCurrent = conversation === current ? "true" : null),
  };
}
