// Keeps the scroll position and the keyboard's focus with each entry of the history, so that Back and a reload return to them.

const FOCUSABLE = "a[href], button, input, summary, canvas";
/** Browsers limit how often the history may be changed. */
const SAVE_DELAY = 150;

let isRestoring = false;
let saveTimer = 0;

function savePlace() {
  clearTimeout(saveTimer);
  const focus = [...document.querySelectorAll(FOCUSABLE)].findIndex((element) => element === document.activeElement);
  if (!isRestoring) history.replaceState({ scroll: scrollY, focus }, "");
}

/** To be called once a view has been begun. A new entry starts at the top, with the focus on its content. */
export async function restorePlace() {
  clearTimeout(saveTimer);
  /** @type {{ scroll: number, focus: number }} */
  const { scroll, focus } = history.state ?? { scroll: 0, focus: -1 };
  const begun = document.body.lastElementChild;
  isRestoring = true;
  scrollTo(0, 0);
  do await new Promise(requestAnimationFrame);
  while (begun?.isConnected && document.querySelector("[aria-busy]"));
  if (!begun?.isConnected) return;
  const element = document.querySelectorAll(FOCUSABLE)[focus] ?? document.querySelector("main");
  const isUntouched = document.activeElement === document.body;
  if (element instanceof HTMLElement && isUntouched) element.focus({ preventScroll: true });
  if (scroll > 0) scrollTo(0, scroll);
  isRestoring = false;
}

export function keepPlace() {
  history.scrollRestoration = "manual";
  const saveSoon = () => {
    clearTimeout(saveTimer);
    saveTimer = setTimeout(savePlace, SAVE_DELAY);
  };
  addEventListener("scroll", saveSoon);
  addEventListener("focusin", saveSoon);
  addEventListener("click", savePlace, { capture: true });
}
