// Decides whether a key is the page's or the focused control's.
// A click leaves the focus on a control, but the user's mind is still on the graph. So only the search box, and a
// control that was reached with Tab, keep any keys for themselves.

function isControlsKey({ target, key }) {
  if (document.body.dataset.focusBy === "pointer") return false;
  if (key === "ArrowUp" || key === "ArrowDown") return target.closest("section, h1") !== null; // They scroll it.
  // On the table's chosen row, Enter steps through the matches, and Space gives them up.
  return key === "Enter" && target.matches("button:not(td [aria-pressed=true])");
}

// Both arguments map the name of a key to its action.
function listenForKeys(pageKeys, searchKeys) {
  addEventListener("pointerdown", () => (document.body.dataset.focusBy = "pointer"));
  addEventListener("keydown", (event) => {
    if (event.key === "Tab") document.body.dataset.focusBy = "keyboard";
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    const keys = event.target === byId("search") ? searchKeys : isControlsKey(event) ? {} : pageKeys;
    const action = keys[event.key.length === 1 ? event.key.toLowerCase() : event.key];
    if (!action) return;
    event.preventDefault();
    action(event);
  });
}
