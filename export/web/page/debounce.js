// Debounce clicks, so that a double tap acts once.

const DEBOUNCE_MS = 500;

/**
 * Suppress any click on a control within `DEBOUNCE_MS` of the previous one.
 *
 * "Try again" and "Cancel" replace each other, in position and in focus. A second tap, or a repeating key, would
 * otherwise activate the opposite button.
 */
export function debounceClicks() {
  let lastClickTime = -Infinity;
  let timer;

  function onClick(event) {
    // A tap on a label is dispatched again as a click on its input, and only that click counts.
    if (!event.target.closest("button, input")) return;
    // The timestamp is that of the tap itself, even if inference delayed the event.
    if (event.timeStamp - lastClickTime < DEBOUNCE_MS) {
      event.preventDefault();
      event.stopPropagation();
    }
    lastClickTime = event.timeStamp;
    setButtonState({ isDisabled: true });
    clearTimeout(timer);
    timer = setTimeout(() => setButtonState({ isDisabled: false }), DEBOUNCE_MS);
  }

  document.addEventListener("click", onClick, { capture: true });
}

// Unlike `disabled`, this lets a button keep the focus.
function setButtonState({ isDisabled }) {
  for (const button of document.querySelectorAll("button")) {
    button.setAttribute("aria-disabled", String(isDisabled));
  }
}
