// The choice of model, and the notice that says why there is none.

import { listChatModels } from "./api.js";
import { shortName } from "./chat.js";
import { byId, setText } from "./dom.js";

const NO_CHAT_MODEL = "This server has no model that can chat: none both writes text and has a chat template.";

export class ModelPicker {
  #select = byId("model");
  #models = [];
  #loads = 0;

  constructor(onChoice) {
    this.#select.addEventListener("change", () => onChoice(this.chosen));
    this.#select.replaceChildren(new Option("Loading…", ""));
  }

  /** The model's id, or "" if there is none. */
  get chosen() {
    return this.#select.value;
  }

  async load(key) {
    const thisLoad = ++this.#loads;
    let models = [];
    let problem = null;
    try {
      models = await listChatModels(key);
      if (models.length === 0) problem = { message: NO_CHAT_MODEL };
    } catch (error) {
      problem = error;
    }
    const isOvertaken = thisLoad !== this.#loads; // by a load with a newer key
    if (isOvertaken) return;
    this.#offer(models);
    this.#showProblem(problem);
  }

  /** Chooses this model if the server has it, and otherwise the first. */
  prefer(model) {
    this.#select.selectedIndex = Math.max(0, this.#models.indexOf(model));
  }

  #offer(models) {
    this.#models = models;
    this.#select.disabled = models.length === 0;
    const areShortNamesDistinct = new Set(models.map(shortName)).size === models.length;
    const options = models.map((id) => new Option(areShortNamesDistinct ? shortName(id) : id, id));
    if (options.length === 0) options.push(new Option("No model", ""));
    this.#select.replaceChildren(...options);
  }

  #showProblem(problem) {
    const notice = byId("server-notice");
    notice.hidden = problem === null;
    setText(notice.firstElementChild, problem?.message ?? "");
    byId("notice-key").hidden = problem?.kind !== "key";
    byId("reload-models").hidden = problem?.kind === "key";
  }
}
