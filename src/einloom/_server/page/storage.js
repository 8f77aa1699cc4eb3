// What the browser keeps: chats, the settings for new ones, the key and the unsent message.
// Storage may be full, damaged or forbidden, and the page works on regardless.

import { restoreChat, restoreSettings } from "./chat.js";

// Servers behind one proxy share an origin, and so its storage, but should not share chats or keys.
const PREFIX = `einloom:${location.pathname}:`;
const CHAT_PREFIX = `${PREFIX}chat:`;
const SETTINGS = `${PREFIX}settings`;
const KEY = `${PREFIX}key`;
const DRAFT = `${PREFIX}draft`;

const lasting = storageArea("localStorage");
const thisTab = storageArea("sessionStorage");

/** All chats. Each is stored under a name of its own, so that a tab never writes over those that it did not change. */
export class ChatStore {
  #chats = new Map();
  #unsaved = new Set();

  /** `onChangeElsewhere(id, chat)` hears of what another tab did; `chat` is null if it was deleted. */
  constructor(onChangeElsewhere) {
    for (const name of lasting.names()) {
      if (name.startsWith(CHAT_PREFIX)) this.#load(name.slice(CHAT_PREFIX.length));
    }
    window.addEventListener("storage", ({ key: name }) => {
      if (!name?.startsWith(CHAT_PREFIX)) return;
      const id = name.slice(CHAT_PREFIX.length);
      onChangeElsewhere(id, this.#load(id));
    });
  }

  get hasUnsaved() {
    return this.#unsaved.size > 0;
  }

  get(id) {
    return this.#chats.get(id);
  }

  newestFirst() {
    return [...this.#chats.values()].sort((first, second) => second.updated - first.updated);
  }

  save(chat) {
    this.#chats.set(chat.id, chat);
    if (lasting.write(CHAT_PREFIX + chat.id, chat)) this.#unsaved.delete(chat.id);
    else this.#unsaved.add(chat.id);
  }

  delete(id) {
    this.#chats.delete(id);
    this.#unsaved.delete(id);
    lasting.remove(CHAT_PREFIX + id);
    for (const waiting of [...this.#unsaved]) this.save(this.#chats.get(waiting)); // there may be room now
  }

  #load(id) {
    const chat = restoreChat(id, lasting.read(CHAT_PREFIX + id));
    if (chat === null) this.#chats.delete(id);
    else this.#chats.set(id, chat);
    this.#unsaved.delete(id);
    return chat;
  }
}

export function loadSettings() {
  return restoreSettings(lasting.read(SETTINGS));
}

export function saveSettings(settings) {
  lasting.write(SETTINGS, settings);
}

export function loadKey() {
  const remembered = lasting.readString(KEY);
  const value = thisTab.readString(KEY) || remembered;
  return { value, remember: value !== "" && value === remembered };
}

export function saveKey({ value, remember }) {
  thisTab.write(KEY, value);
  if (remember) lasting.write(KEY, value);
  else lasting.remove(KEY);
}

export function loadDraft() {
  return thisTab.readString(DRAFT);
}

export function saveDraft(text) {
  thisTab.write(DRAFT, text);
}

/** JSON values in one of the browser's storage areas. Where storage is forbidden, even naming the area throws. */
function storageArea(area) {
  function attempt(action, fallback) {
    try {
      return action(window[area]);
    } catch {
      return fallback;
    }
  }

  function read(name) {
    return attempt((storage) => JSON.parse(storage.getItem(name)), null);
  }

  return {
    read,
    readString(name) {
      const value = read(name);
      return typeof value === "string" ? value : "";
    },
    names: () => attempt((storage) => Object.keys(storage), []),
    remove: (name) => attempt((storage) => storage.removeItem(name), null),
    write(name, value) {
      return attempt((storage) => {
        storage.setItem(name, JSON.stringify(value));
        return true;
      }, false);
    },
  };
}
