// Searching, sorting and paging.
const collator = new Intl.Collator("en", { numeric: true });
const words = (text) => text.toLowerCase().replace(/[\s(),]+/g, " ").trim();
const amount = (cell) => (cell === "" ? NaN : Number(cell.split(" to ")[0].replace("∞", "Infinity").replace(/[,%]/g, "")));

function comparing(cells, direction) {
  const amounts = cells.map(amount), isText = amounts.map(Number.isNaN);
  // Numbers come first and blanks last, whichever the direction.
  return (a, b) =>
    !cells[a] - !cells[b] ||
    isText[a] - isText[b] ||
    direction * (isText[a] ? collator.compare(cells[a], cells[b]) : amounts[a] - amounts[b] || 0);
}

for (const card of cards("table")) {
  if (!card.querySelector("table")) continue;
  const { rows: size, columns } = dataOf(card), body = card.querySelector("tbody");
  const search = card.querySelector("input"), heads = [...card.querySelectorAll("th")];
  const names = [...body.rows[0].cells].map((cell) => cell.dataset.name);
  const labels = columns.filter(([numeric]) => !numeric).map(([, cells]) => cells);
  const all = [...columns[0][1].keys()];
  let order = null, found = all, first = 0, texts;

  function show() {
    body.replaceChildren();
    for (const row of found.slice(first, first + size)) {
      const line = element(body, "tr");
      columns.forEach(([numeric, cells, link], column) => {
        const cell = element(line, "td", { class: numeric ? "number" : "", "data-name": names[column] });
        const href = link && cells[row] && `./${cells[row].split("/").map(encodeURIComponent).join("/")}/${link}`;
        (href ? element(cell, "a", { href }) : cell).textContent = cells[row];
      });
    }
    if (!search) return;
    const count = (n) => n.toLocaleString("en"), last = Math.min(first + size, found.length);
    card.querySelector("output").value = last ? `${count(first + 1)}–${count(last)} of ${count(found.length)}` : "No match";
    button(card, "previous").disabled = first === 0;
    button(card, "next").disabled = last === found.length;
  }

  function select() {
    const query = words(search?.value ?? ""), terms = query.split(" ");
    texts ??= all.map((row) => words(labels.map((cells) => cells[row]).join(" ")) + " ");
    const exact = (row) => texts[row].startsWith(query + " ");
    found = all.filter((row) => terms.every((term) => texts[row].includes(term)));
    found.sort((a, b) => exact(b) - exact(a) || (order?.(a, b) ?? 0));
    first = 0;
    show();
  }

  heads.forEach((head, column) => {
    head.onclick = () => {
      const rising = head.ariaSort !== "ascending";
      for (const other of heads) other.removeAttribute("aria-sort");
      head.setAttribute("aria-sort", rising ? "ascending" : "descending");
      order = comparing(columns[column][1], rising ? 1 : -1);
      select();
    };
  });
  if (search) {
    search.oninput = select;
    for (const name of ["previous", "next"]) button(card, name).hidden = all.length <= size;
    button(card, "previous").onclick = () => show((first -= size));
    button(card, "next").onclick = () => show((first += size));
  }
  show();
}
