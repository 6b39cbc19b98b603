// What the cards share. Users' text is only ever set as text, never as HTML.
const cards = (kind) => document.querySelectorAll(`.card.${kind}`);
const dataOf = (card) => JSON.parse(card.querySelector("script").textContent);
const button = (card, name) => card.querySelector(`button[name=${name}]`);

function element(parent, name, attributes = {}, text = "") {
  const space = name === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
  const made = parent.appendChild(document.createElementNS(space, name));
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.textContent = text;
  return made;
}

// Or a line could break between a flag's two dashes.
const command = document.querySelector(".command code"), pieces = command.textContent.split(/(--[\w-]+)/);
command.replaceChildren();
pieces.forEach((piece, k) => element(command, "span", k % 2 ? { style: "white-space:nowrap" } : {}, piece));

button(document, "copy").onclick = ({ target }) => {
  getSelection().selectAllChildren(command);
  navigator.clipboard?.writeText(command.textContent).then(() => (target.textContent = "Copied"), () => {});
};
