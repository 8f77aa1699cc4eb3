// Keeps the end of growing content in view, but only for a reader who is there.

const NEAR_END_PIXELS = 32;
const ROUNDING_PIXELS = 2;

export class Scroller {
  #element;
  #button;
  #isFollowing = true;
  #lastTop = 0;

  /** `button` appears while the end is out of view, and leads back to it. */
  constructor(element, content, button) {
    this.#element = element;
    this.#button = button;
    element.addEventListener("scroll", () => this.#noteMovement());
    button.addEventListener("click", () => {
      this.goToEnd();
      element.focus(); // the button is gone, and the focus should not go with it
    });
    // A growing message box or a phone's keyboard takes space from the bottom.
    new ResizeObserver(() => this.#follow()).observe(element);
    // Unfolding something moves the end without a scroll.
    new ResizeObserver(() => this.#showButton()).observe(content);
  }

  keepingPlace(changeContent) {
    this.#noteMovement(); // the reader may have scrolled since the last event
    changeContent();
    this.#follow();
  }

  goToEnd() {
    this.#isFollowing = true;
    this.#follow();
  }

  #follow() {
    if (this.#isFollowing) this.#element.scrollTop = this.#element.scrollHeight;
    this.#lastTop = this.#element.scrollTop;
    this.#showButton();
  }

  /** Goes by direction, so that the smallest move upwards escapes a fast answer. */
  #noteMovement() {
    const movement = this.#element.scrollTop - this.#lastTop;
    const distance = this.#distanceToEnd();
    if (movement < 0) this.#isFollowing = distance <= ROUNDING_PIXELS;
    if (movement > 0) this.#isFollowing = distance <= NEAR_END_PIXELS;
    this.#lastTop = this.#element.scrollTop;
    this.#showButton();
  }

  #showButton() {
    this.#button.hidden = this.#distanceToEnd() <= NEAR_END_PIXELS;
  }

  #distanceToEnd() {
    const { scrollHeight, scrollTop, clientHeight } = this.#element;
    return scrollHeight - scrollTop - clientHeight;
  }
}
