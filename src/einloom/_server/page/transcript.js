// The messages of the open chat.

import { hasText, shortName } from "./chat.js";
import { copyFromButton } from "./clipboard.js";
import { byId, fromTemplate, setText } from "./dom.js";
import { MarkdownView } from "./markdown-view.js";
import { Scroller } from "./scroller.js";

const ENDING_NOTES = new Map([
  ["length", "The answer was cut off at the length limit."],
  ["stopped", "Stopped."],
  ["unfinished", "This answer was not finished."],
]);

export class Transcript {
  #scroller = new Scroller(byId("transcript"), byId("messages"), byId("to-latest"));
  #actions;
  #chatId = null;
  #views = [];

  /** `actions` has what an answer's buttons do: regenerate, retry, edit and key. */
  constructor(actions) {
    this.#actions = actions;
  }

  show(chat, isWriting) {
    this.#scroller.keepingPlace(() => {
      if (chat.id !== this.#chatId) {
        this.#chatId = chat.id;
        this.#removeViewsFrom(0);
        this.goToLatest();
      }
      byId("welcome").hidden = chat.messages.length > 0;
      chat.messages.forEach((message, index) => {
        const isLast = index === chat.messages.length - 1;
        this.#viewAt(index, message.role).show(message, { isLast, isWriting: isLast && isWriting });
      });
      this.#removeViewsFrom(chat.messages.length);
    });
  }

  /** Cheaper than `show`, for when nothing has changed but that the last answer grew. */
  showProgress(answer) {
    this.#scroller.keepingPlace(() => this.#views.at(-1).show(answer, { isLast: true, isWriting: true }));
  }

  goToLatest() {
    this.#scroller.goToEnd();
  }

  #viewAt(index, role) {
    if (this.#views[index]?.role !== role) {
      this.#removeViewsFrom(index);
      const view = role === "user" ? new QuestionView() : new AnswerView(this.#actions);
      this.#views.push(view);
      byId("messages").append(view.element);
    }
    return this.#views[index];
  }

  #removeViewsFrom(index) {
    for (const view of this.#views.splice(index)) view.element.remove();
  }
}

class QuestionView {
  role = "user";
  element = fromTemplate("question");

  show(question) {
    setText(this.element, question.content);
  }
}

class AnswerView {
  role = "assistant";
  element = fromTemplate("answer");
  #answer;
  #reasoning = this.element.querySelector(".reasoning");
  #waiting = this.element.querySelector(".waiting");
  #ending = this.element.querySelector(".ending");
  #notice = this.element.querySelector(".notice");
  #figures = this.element.querySelector(".figures");
  #reasoningText = new MarkdownView(this.element.querySelector(".reasoning .markdown"));
  #contentText = new MarkdownView(this.element.querySelector(".content"));
  #buttons = {};

  constructor(actions) {
    for (const button of this.element.querySelectorAll("button")) this.#buttons[button.dataset.action] = button;
    const allActions = {
      ...actions,
      copy: (button) => copyFromButton(button, this.#answer.content.trim()),
      "copy-code": (button) => copyFromButton(button, button.closest(".code-block").querySelector("code").textContent),
    };
    this.element.addEventListener("click", (event) => {
      const button = event.target.closest("button");
      if (button !== null) allActions[button.dataset.action](button);
    });
    this.#reasoning.addEventListener("toggle", () => this.#showReasoningIfOpen());
  }

  show(answer, { isLast, isWriting }) {
    this.#answer = answer;
    this.element.setAttribute("aria-busy", isWriting);
    this.#waiting.hidden = !isWriting || hasText(answer);

    const isThinking = isWriting && answer.content === "";
    this.#reasoning.hidden = answer.reasoning.trim() === "";
    this.#reasoning.classList.toggle("thinking", isThinking);
    setText(this.#reasoning.firstElementChild, isThinking ? "Thinking…" : "Reasoning");
    this.#showReasoningIfOpen();
    this.#contentText.show(answer.content);

    const note = isWriting ? "" : endingNote(answer);
    this.#ending.hidden = note === "";
    setText(this.#ending, note);
    this.#notice.hidden = answer.error === "";
    setText(this.#notice.firstElementChild, errorText(answer));
    setText(this.#figures, hasText(answer) ? figures(answer) : "");
    this.#showButtons(answer, isLast, isWriting);
  }

  #showReasoningIfOpen() {
    if (this.#reasoning.open) this.#reasoningText.show(this.#answer.reasoning);
  }

  #showButtons(answer, isLast, isWriting) {
    this.#buttons.copy.hidden = isWriting || answer.content === "";
    this.#buttons.regenerate.hidden = isWriting || !isLast || answer.error !== "";
    this.#buttons.retry.hidden = !isLast;
    this.#buttons.key.hidden = !isLast || answer.errorKind !== "key";
    this.#buttons.edit.hidden = !isLast || answer.errorKind === "key" || hasText(answer);
  }
}

export function endingNote(answer) {
  if (answer.ending === "complete" && answer.content.trim() === "") return "The model gave no answer.";
  return ENDING_NOTES.get(answer.ending) ?? "";
}

function errorText({ error, errorKind }) {
  if (errorKind !== "too-long") return error;
  return `This chat is too long for the model. Shorten the message, or start a new chat.\n${error}`;
}

function figures({ model, tokens, tokensPerSecond }) {
  const parts = [];
  if (tokensPerSecond !== null) {
    const speed = tokens === null ? `about ${Math.round(tokensPerSecond)}` : tokensPerSecond.toFixed(1);
    parts.push(`${speed} tokens/s`);
  }
  if (tokens !== null) parts.push(tokens === 1 ? "1 token" : `${tokens} tokens`);
  parts.push(shortName(model));
  return parts.join(" · ");
}
