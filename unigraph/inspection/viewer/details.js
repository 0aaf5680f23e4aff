// The pane of the selected node's details. It grows with them, and says so when there are more than it can show.

const MOST_LINKS = 12;

function addFact(name, text = "") {
  htmlElement("dt", byId("details"), name);
  return appendWrapping(htmlElement("dd", byId("details")), text);
}

function addFacts(facts) {
  for (const [name, value] of Object.entries(facts)) if (value) addFact(name, value);
}

function addOperators({ operator }) {
  const fused = fusedOperators(operator);
  if (!fused) return addFacts({ Operator: operator });
  const value = addFact("Operators");
  for (const { names, where } of fused) {
    const list = htmlElement("ul", value);
    if (where) htmlElement("li", list, where).className = "source";
    for (const name of names) appendWrapping(htmlElement("li", list), name);
  }
}

// Each link selects its `node`. Of a long list the first few show, and a button for the rest.
function addLinks(name, links, tag, onChoose) {
  if (!links.length) return;
  const value = addFact(name);
  const addLink = ({ node, text }) => {
    const link = appendWrapping(htmlElement("button", htmlElement(tag, value)), text);
    Object.assign(link, { title: node.label }).addEventListener("click", () => onChoose(node.index));
    return link;
  };
  links.slice(0, MOST_LINKS).forEach(addLink);
  if (links.length <= MOST_LINKS) return;
  const rest = htmlElement("button", value, `and ${whole(links.length - MOST_LINKS)} more`);
  rest.addEventListener("click", () => {
    rest.remove();
    links.slice(MOST_LINKS).map(addLink)[0].focus();
  });
}

function addDetails(node, box, onChoose) {
  addFacts({ Name: node.shortName, ...placeOf(node, box), Role: node.role });
  if (node.reason) addFact("Why", node.reason).className = "prose";
  addFacts(timesOf(node, box));
  addOperators(node);
  addFacts({ Line: node.where });
  const others = [...box.lines].filter(([where]) => where !== node.where);
  const lines = others.map(([where, nodes]) => ({ node: nodes[0], text: `${where || "unknown"} ×${nodes.length}` }));
  addLinks("Other lines", lines, "div", onChoose);
  addFacts(launchOf(node, box));
  for (const [name, neighbours] of Object.entries(neighboursOf(node)))
    addLinks(name, neighbours.map((each) => ({ node: each, text: each.index })), "span", onChoose);
  if (node.fullName === node.shortName) return;
  // A template's full name can fill the pane, so it comes last and takes the whole width.
  const value = addFact("Full name", node.fullName);
  value.className = value.previousSibling.className = "wide";
}

// Without a node, the list is empty and the page shows the keys in its place.
function showDetails(node, box, onChoose) {
  const list = byId("details"), hadFocus = list.contains(document.activeElement);
  list.replaceChildren();
  byId("node-pane").scrollTop = 0;
  if (hadFocus) byId("node-pane").focus();
  if (node) addDetails(node, box, onChoose);
}

// Keeps the pane from growing or shrinking, so that a row of the table stays under the pointer that clicked it.
function holdDetailsHeight() {
  byId("node-pane").style.height = `${byId("node-pane").getBoundingClientRect().height}px`;
}

function releaseDetailsHeight() {
  byId("node-pane").style.height = "";
}

// Many browsers hide a scroll bar until it moves, and a name that is cut at the pane's edge would look whole.
function watchDetailsOverflow() {
  const pane = byId("node-pane");
  const update = () => pane.classList.toggle("has-more", pane.scrollHeight - pane.scrollTop - pane.clientHeight > 8);
  const observer = new ResizeObserver(update);
  for (const each of [pane, byId("details")]) observer.observe(each);
  pane.addEventListener("scroll", update);
}
