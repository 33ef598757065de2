// The view is in the address, so that it can be linked, and Back returns to the one before.

const view = () => new URLSearchParams(location.hash.slice(1));
const followers = [];
let lastTyped = null;

// An empty value takes its name out. Keys that are typed one after the other make one step of the history.
function changeView(changes, typed = null) {
  const next = view();
  for (const [name, value] of Object.entries(changes)) {
    if (value == null || value === "") next.delete(name);
    else next.set(name, value);
  }
  history[typed && typed === lastTyped ? "replaceState" : "pushState"](null, "", `#${next}`);
  lastTyped = typed;
  followView();
}

function followView() {
  const now = view();
  followers.forEach((follow) => follow(now));
}

addEventListener("popstate", () => {
  lastTyped = null;
  followView();
});
