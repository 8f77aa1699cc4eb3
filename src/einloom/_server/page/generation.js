// One answer being written: from the request to how it ended and how fast it was.

import { streamAnswer } from "./api.js";
import { hasText, newAnswer, requestFor } from "./chat.js";

// Text that all came within this time says more about the network's buffers than about the model.
const SHORTEST_TIMED_SECONDS = 0.05;

export class Generation {
  #controller = new AbortController();
  #request;
  #replaced;
  #askedAt;
  #firstTextAt = null;
  #textPieces = 0;

  /** Puts an empty answer at the end of the chat, in place of the one that may be there. */
  constructor(chat) {
    this.chat = chat;
    this.#replaced = chat.messages.at(-1).role === "assistant" ? chat.messages.pop() : null;
    this.#request = requestFor(chat);
    this.answer = newAnswer(chat.settings.model);
    chat.messages.push(this.answer);
  }

  /** Fills in the answer, and calls `onProgress` whenever it grows. A failure is recorded in it, not thrown. */
  async run(key, onProgress) {
    this.#askedAt = performance.now();
    try {
      for await (const piece of streamAnswer(this.#request, key, this.#controller.signal)) {
        this.#add(piece);
        onProgress();
      }
      if (this.answer.ending === "unfinished") this.answer.ending = "complete";
    } catch (error) {
      // Once the model has finished, only the count of tokens can have been lost.
      if (this.answer.ending === "unfinished") this.#endEarly(error);
      this.#controller.abort();
    }
  }

  stop() {
    this.#controller.abort();
  }

  #add({ content, reasoning, finishReason, tokens }) {
    const answer = this.answer;
    if (content !== "" || reasoning !== "") {
      answer.content += content;
      answer.reasoning += reasoning;
      this.#firstTextAt ??= performance.now();
      this.#textPieces += 1;
      // An estimate until the server gives its count, as a piece may hold several tokens.
      answer.tokensPerSecond = this.#speedSinceFirstText(this.#textPieces);
    }
    if (finishReason !== null) answer.ending = finishReason === "length" ? "length" : "complete";
    if (tokens !== null) {
      answer.tokens = tokens;
      answer.tokensPerSecond = this.#speedSinceFirstText(tokens) ?? tokens / secondsSince(this.#askedAt);
    }
  }

  #speedSinceFirstText(tokens) {
    if (this.#firstTextAt === null || tokens < 2) return null;
    const seconds = secondsSince(this.#firstTextAt);
    // The first token was made before the clock started.
    return seconds < SHORTEST_TIMED_SECONDS ? null : (tokens - 1) / seconds;
  }

  #endEarly(error) {
    const answer = this.answer;
    const wasStopped = this.#controller.signal.aborted;
    answer.ending = wasStopped ? "stopped" : "failed";
    // An attempt that came to nothing should not cost the answer that it was to replace.
    if (!hasText(answer) && this.#replaced !== null && hasText(this.#replaced)) Object.assign(answer, this.#replaced);
    if (!wasStopped) {
      answer.error = error.message;
      answer.errorKind = error.kind ?? "other";
    }
  }
}

function secondsSince(moment) {
  return (performance.now() - moment) / 1000;
}
