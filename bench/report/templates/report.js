const table = document.getElementById("configurations");
const body = table?.tBodies[0];
const collator = new Intl.Collator("en", { numeric: true });

function sortBy(heading) {
  const numeric = heading.classList.contains("number");
  const before = heading.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : numeric;
  const compare = numeric ? (a, b) => a - b : collator.compare;
  const keyed = Array.from(body.rows, (row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: numeric ? cell.dataset.value : cell.textContent };
  });
  // What was not measured goes last, whichever way the rest is sorted.
  keyed.sort((a, b) => !a.key - !b.key || (a.key ? compare(a.key, b.key) * (descending ? -1 : 1) : 0));
  body.replaceChildren();
  for (const { row } of keyed) body.append(row);
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
}

function keepRows(query) {
  const words = query.toLowerCase().split(/\s+/);
  for (const row of Array.from(body.rows)) {
    const text = Array.from(row.cells, (cell) => cell.textContent).join(" ").toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
}

for (const heading of table?.tHead.rows[0].cells ?? []) heading.addEventListener("click", () => sortBy(heading));
document.getElementById("search")?.addEventListener("input", (event) => keepRows(event.target.value));
