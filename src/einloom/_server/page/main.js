// Holds the page's state, and joins the views to storage and to the server.
// The open chat is named in the address, after the #, so each tab has its own and a reload returns to it.

import { newChat, newChatId, newQuestion, titleOf } from "./chat.js";
import { belongsToInputMethod, Composer } from "./composer.js";
import { announce, byId } from "./dom.js";
import { Generation } from "./generation.js";
import { ModelPicker } from "./model-picker.js";
import { SettingsDialog } from "./settings-dialog.js";
import { Sidebar } from "./sidebar.js";
import { ChatStore, loadKey, loadSettings, saveKey, saveSettings } from "./storage.js";
import { endingNote, Transcript } from "./transcript.js";

const SAVE_EVERY_MILLISECONDS = 1000;

const store = new ChatStore(acceptChangeFromOtherTab);
const sidebar = new Sidebar({ open: goToChat, startNew: () => goToChat(""), delete: deleteChat, restore: saveChat });
const transcript = new Transcript({ regenerate, retry: regenerate, edit: takeBackQuestion, key: askForKey });
const composer = new Composer({ send, stop });
const modelPicker = new ModelPicker((model) => changeSettings({ model }));
const settingsDialog = new SettingsDialog(acceptSettings);

// The answers being written, by the id of their chat. They go on while another chat is open.
const generations = new Map();
let key = loadKey();
let chat;
let isFrameRequested = false;

function show() {
  const isWriting = generations.has(chat.id);
  modelPicker.prefer(chat.settings.model);
  sidebar.show(store.newestFirst(), chat.id);
  composer.show({ isWriting, hasModel: modelPicker.chosen !== "" });
  byId("storage-notice").hidden = !store.hasUnsaved;
  byId("open-settings").classList.toggle("changed", chat.settings.system !== "" || chat.settings.temperature !== null);
  document.title = chat.messages.length > 0 ? `${titleOf(chat)} · einloom` : "einloom";
  transcript.show(chat, isWriting);
}

/** Draws once a frame, however many pieces of text arrive in it. */
function showProgressSoon() {
  if (isFrameRequested) return;
  isFrameRequested = true;
  requestAnimationFrame(() => {
    isFrameRequested = false;
    const generation = generations.get(chat.id);
    if (generation !== undefined) transcript.showProgress(generation.answer);
  });
}

// Chats

function addressOf(id) {
  return id === "" ? location.pathname + location.search : `#${id}`;
}

function openChatInAddress() {
  chat = store.get(location.hash.slice(1)) ?? newChat(loadSettings());
  show();
}

function goToChat(id) {
  if (id !== location.hash.slice(1)) history.pushState(null, "", addressOf(id));
  openChatInAddress();
  composer.offerFocus();
}

function saveChat(changed) {
  store.save(changed);
  show();
}

function deleteChat(id) {
  const deleted = store.get(id);
  store.delete(id);
  forgetChat(id);
  return deleted;
}

function forgetChat(id) {
  generations.get(id)?.stop();
  generations.delete(id);
  if (id === chat.id) {
    history.replaceState(null, "", addressOf(""));
    chat = newChat(chat.settings);
  }
  show();
}

function acceptChangeFromOtherTab(id, changed) {
  if (changed === null) {
    forgetChat(id);
    return;
  }
  if (generations.has(id)) continueAsCopy(generations.get(id));
  else if (id === chat.id) chat = changed;
  show();
}

/** Two tabs are writing to one chat. This one moves to a copy, so that neither loses anything. */
function continueAsCopy(generation) {
  const copy = generation.chat;
  generations.delete(copy.id);
  copy.id = newChatId();
  generations.set(copy.id, generation);
  store.save(copy);
  if (copy === chat) history.replaceState(null, "", addressOf(copy.id));
}

// Answers

function send(text) {
  chat.messages.push(newQuestion(text));
  history.replaceState(null, "", addressOf(chat.id));
  writeAnswer();
}

function regenerate() {
  if (generations.has(chat.id)) return;
  composer.offerFocus();
  writeAnswer();
}

async function writeAnswer() {
  chat.settings.model = modelPicker.chosen || chat.settings.model;
  chat.updated = Date.now();
  const generation = new Generation(chat);
  generations.set(chat.id, generation);
  saveChat(chat);
  transcript.goToLatest();
  announce("The model is answering.");

  const saving = setInterval(() => saveProgress(generation), SAVE_EVERY_MILLISECONDS);
  await generation.run(key.value, showProgressSoon);
  clearInterval(saving);

  if (!isCurrent(generation)) return;
  generations.delete(generation.chat.id);
  saveChat(generation.chat);
  announce(generation.answer.error || endingNote(generation.answer) || "The answer is complete.");
  if (generation.answer.errorKind === "no-model") loadModels(); // the server was started anew, with other models
}

/** False once the chat has been deleted. */
function isCurrent(generation) {
  return generations.get(generation.chat.id) === generation;
}

function saveProgress(generation) {
  if (isCurrent(generation)) store.save(generation.chat);
}

function stop() {
  generations.get(chat.id)?.stop();
}

/** Moves the last question, which got no answer, back to the message box. */
function takeBackQuestion() {
  const [question] = chat.messages.splice(-2);
  composer.takeBack(question.content);
  if (chat.messages.length > 0) saveChat(chat);
  else deleteChat(chat.id);
}

// Settings

function changeSettings(changes) {
  const isChanged = Object.entries(changes).some(([name, value]) => chat.settings[name] !== value);
  if (!isChanged) return;
  chat.settings = { ...chat.settings, ...changes };
  saveSettings(chat.settings);
  if (chat.messages.length > 0) store.save(chat);
  show();
}

function acceptSettings(settings, enteredKey) {
  changeSettings(settings);
  const isNewKey = enteredKey.value !== key.value;
  if (isNewKey || enteredKey.remember !== key.remember) saveKey(enteredKey);
  key = enteredKey;
  if (isNewKey) loadModels();
}

function askForKey() {
  settingsDialog.open(chat.settings, key);
  settingsDialog.focusKey();
}

async function loadModels() {
  await modelPicker.load(key.value);
  show();
  const hasLostFocus = document.activeElement === document.body || document.activeElement.closest("[hidden]") !== null;
  if (hasLostFocus) composer.offerFocus();
}

document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || belongsToInputMethod(event) || settingsDialog.isOpen) return;
  if (sidebar.isDrawerOpen) sidebar.closeDrawer();
  else stop();
});
byId("open-settings").addEventListener("click", () => settingsDialog.open(chat.settings, key));
byId("notice-key").addEventListener("click", askForKey);
byId("reload-models").addEventListener("click", loadModels);
window.addEventListener("popstate", openChatInAddress);
window.addEventListener("pagehide", () => generations.forEach(saveProgress));
window.addEventListener("pageshow", (event) => {
  // A page that the Back button wakes has missed what other tabs stored, and would write over it.
  if (event.persisted) location.reload();
});

openChatInAddress();
composer.offerFocus();
loadModels();
