// What a chat is, and what the server is told of it.

const TITLE_CHARACTERS = 80;

const BLANK_SETTINGS = { model: "", system: "", temperature: null };
const BLANK_QUESTION = { role: "user", content: "" };
const BLANK_ANSWER = {
  role: "assistant",
  content: "",
  reasoning: "",
  model: "",
  ending: "unfinished", // then "complete", "length", "stopped" or "failed"
  error: "",
  errorKind: "",
  tokens: null,
  tokensPerSecond: null,
};

export function newChatId() {
  // Not crypto.randomUUID, which a page on plain HTTP lacks.
  const words = crypto.getRandomValues(new Uint32Array(2));
  return Array.from(words, (word) => word.toString(16).padStart(8, "0")).join("");
}

export function newChat(settings) {
  return { id: newChatId(), updated: 0, settings, messages: [] };
}

export function newQuestion(content) {
  return { ...BLANK_QUESTION, content };
}

export function newAnswer(model) {
  return { ...BLANK_ANSWER, model };
}

export function hasText(answer) {
  return answer.content !== "" || answer.reasoning !== "";
}

export function titleOf(chat) {
  const opening = chat.messages[0].content.trim().slice(0, TITLE_CHARACTERS);
  return opening.replace(/\s+/g, " ");
}

/** A model's id without its owner, which would fill a phone's width. */
export function shortName(model) {
  return model.slice(model.lastIndexOf("/") + 1) || model;
}

/** The request for an answer to the chat's messages. */
export function requestFor(chat) {
  const { model, system, temperature } = chat.settings;
  const messages = system.trim() === "" ? [] : [{ role: "system", content: system }];
  for (const { role, content, reasoning } of chat.messages) {
    const previous = messages.at(-1);
    if (role === "user" && previous?.role === "user") {
      // The answer between them came to nothing, and many chat templates insist that the roles take turns.
      previous.content += `\n\n${content}`;
    } else if (content !== "") {
      messages.push(reasoning ? { role, content, reasoning_content: reasoning } : { role, content });
    }
  }
  return temperature === null ? { model, messages } : { model, messages, temperature };
}

/** A chat from whatever was found in storage, or null if nothing of it can be used. */
export function restoreChat(id, stored) {
  if (!Array.isArray(stored?.messages)) return null;
  const messages = stored.messages
    .filter((message) => ["user", "assistant"].includes(message?.role))
    .map((message) => restoreFields(message.role === "user" ? BLANK_QUESTION : BLANK_ANSWER, message));
  if (messages[0]?.role !== "user") return null;
  const updated = Number.isFinite(stored.updated) ? stored.updated : 0;
  return { id, updated, settings: restoreSettings(stored.settings), messages };
}

export function restoreSettings(stored) {
  return restoreFields(BLANK_SETTINGS, stored);
}

/** Takes the stored fields that have the right type. One that is blank as null holds a number, the rest strings. */
function restoreFields(blank, stored) {
  const restored = { ...blank };
  for (const [name, blankValue] of Object.entries(blank)) {
    const type = blankValue === null ? "number" : "string";
    if (typeof stored?.[name] === type) restored[name] = stored[name];
  }
  return restored;
}
