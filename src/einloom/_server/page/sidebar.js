// The list of chats, which on a narrow screen is a drawer.

import { titleOf } from "./chat.js";
import { byId, fromTemplate, setText } from "./dom.js";

const narrowScreen = matchMedia("(max-width: 48rem)"); // as in style.css

export class Sidebar {
  #actions;
  #rows = new Map();
  #deleted = [];

  /** `actions` has open(id), startNew(), delete(id), which returns the chat, and restore(chat). */
  constructor(actions) {
    this.#actions = actions;
    byId("open-sidebar").addEventListener("click", () => this.#openDrawer());
    byId("close-sidebar").addEventListener("click", () => this.closeDrawer());
    byId("scrim").addEventListener("click", () => this.closeDrawer());
    narrowScreen.addEventListener("change", () => this.closeDrawer());
    byId("undo-delete").addEventListener("click", () => this.#undoDelete());
    byId("new-chat").addEventListener("click", () => {
      this.closeDrawer();
      actions.startNew();
    });
  }

  get isDrawerOpen() {
    return document.body.classList.contains("drawer-open");
  }

  closeDrawer() {
    if (!this.isDrawerOpen) return;
    this.#setDrawer(false);
    byId("open-sidebar").focus();
  }

  /** Rows are reused, and moved only if out of place, so that the one with the focus keeps it. */
  show(chats, openId) {
    const ids = new Set(chats.map((chat) => chat.id));
    for (const [id, row] of this.#rows) {
      if (ids.has(id)) continue;
      row.remove();
      this.#rows.delete(id);
    }
    const list = byId("chats");
    let next = list.firstElementChild;
    for (const chat of chats) {
      const row = this.#rows.get(chat.id) ?? this.#addRow(chat.id);
      const [link, deleteButton] = row.children;
      const title = titleOf(chat);
      setText(link, title);
      link.setAttribute("aria-current", chat.id === openId ? "page" : "false");
      deleteButton.setAttribute("aria-label", `Delete “${title}”`);
      if (row !== next) list.insertBefore(row, next);
      next = row.nextElementSibling;
    }
  }

  #addRow(id) {
    const row = fromTemplate("chat-row");
    const [link, deleteButton] = row.children;
    link.href = `#${id}`;
    link.addEventListener("click", (event) => {
      const wantsAnotherTab = event.ctrlKey || event.metaKey || event.shiftKey;
      if (wantsAnotherTab) return;
      event.preventDefault();
      this.closeDrawer();
      this.#actions.open(id);
    });
    deleteButton.addEventListener("click", () => this.#delete(id));
    this.#rows.set(id, row);
    return row;
  }

  #delete(id) {
    this.#deleted.push(this.#actions.delete(id));
    this.#showDeleted();
    byId("undo-delete").focus();
  }

  #undoDelete() {
    const chat = this.#deleted.pop();
    this.#actions.restore(chat);
    this.#showDeleted();
    if (this.#deleted.length === 0) this.#rows.get(chat.id).firstElementChild.focus();
  }

  #showDeleted() {
    const count = this.#deleted.length;
    byId("deleted").hidden = count === 0;
    setText(byId("deleted-count"), count === 1 ? "Chat deleted." : `${count} chats deleted.`);
  }

  #openDrawer() {
    this.#setDrawer(true);
    byId("new-chat").focus();
  }

  #setDrawer(isOpen) {
    document.body.classList.toggle("drawer-open", isOpen);
    document.querySelector("main").inert = isOpen;
    byId("open-sidebar").setAttribute("aria-expanded", isOpen);
  }
}
