// A tenant's conversations in localStorage, one item each, kept in step among tabs.

import {ROOT, parseJson} from "./api.js";
import {isConversation, merge} from "./conversation.js";

const SAVE_DELAY_MS = 1000;

export class Store {
  conversations = new Map(); // by id
  unreadable = new Set(); // the names of items that are damaged or of another version. They are left alone
  unsaved = new Set(); // the conversations that storage had no room for
  #pending = new Set();
  #prefix;
  #onChange;

  /** `onChange()` is called for what the caller cannot foresee: another tab's writes, and delayed saves. */
  constructor(tenant, onChange) {
    this.#prefix = `headrace-conversation ${ROOT.pathname} ${tenant} `;
    this.#onChange = onChange;
    for (const name of this.#itemNames()) this.#read(name);
    addEventListener("storage", event => this.#follow(event));
    addEventListener("pagehide", () => this.#savePending());
  }

  add(conversation) {
    this.conversations.set(conversation.id, conversation);
    this.save(conversation);
  }

  save(conversation) {
    this.#pending.delete(conversation);
    if (!this.conversations.has(conversation.id)) return; // it was deleted, or has no turn yet
    const name = this.#prefix + conversation.id;
    try {
      this.#read(name);
      localStorage.setItem(name, JSON.stringify(conversation));
      this.unsaved.delete(conversation);
      this.unreadable.delete(name);
    } catch {
      this.unsaved.add(conversation);
    }
  }

  /** For new tokens, which a reload can also get from the server. */
  saveSoon(conversation) {
    if (!this.#pending.size) setTimeout(() => this.#savePending(), SAVE_DELAY_MS);
    this.#pending.add(conversation);
  }

  delete(conversation) {
    this.#forget(this.#prefix + conversation.id);
    this.#removeItems([this.#prefix + conversation.id]);
  }

  deleteUnreadable() {
    this.#removeItems(this.unreadable);
    this.unreadable.clear();
  }

  #savePending() {
    for (const conversation of this.#pending) this.save(conversation);
    this.#onChange();
  }

  #read(name) {
    const text = localStorage.getItem(name);
    if (text === null) return;
    const stored = parseJson(text);
    if (!isConversation(stored) || name !== this.#prefix + stored.id) this.unreadable.add(name);
    else if (this.conversations.has(stored.id)) merge(this.conversations.get(stored.id), stored);
    else this.conversations.set(stored.id, stored);
  }

  #follow({key: name, newValue}) {
    if (!name?.startsWith(this.#prefix)) return;
    if (newValue === null) {
      this.#forget(name);
      localStorage.removeItem(name); // in case this tab saved it again before it heard
    } else {
      this.#read(name);
    }
    this.#onChange();
  }

  #forget(name) {
    const id = name.slice(this.#prefix.length);
    this.unsaved.delete(this.conversations.get(id));
    this.conversations.delete(id);
    this.unreadable.delete(name);
  }

  #removeItems(names) {
    const present = new Set(this.#itemNames());
    for (const name of names) if (present.has(name)) localStorage.removeItem(name);
    for (const conversation of [...this.unsaved]) this.save(conversation);
  }

  #itemNames() {
    try {
      return Object.keys(localStorage).filter(name => name.startsWith(this.#prefix));
    } catch {
      return []; // storage is switched off
    }
  }
}
