// Searching, ordering and paging of cards. It moves and hides elements, and never makes markup from text.
(() => {
  const FIRST = 6;
  const MORE = 30;
  const found = window.Highlight && new Highlight();
  if (found) CSS.highlights.set("found", found);

  function occurrences(card, pattern) {
    return [...card.querySelectorAll(".text")].flatMap(({ firstChild: node }) =>
      [...(node?.data.matchAll(pattern) ?? [])].map((match) => {
        const range = new Range();
        range.setStart(node, match.index);
        range.setEnd(node, match.index + match[0].length);
        return range;
      }),
    );
  }

  for (const gallery of document.querySelectorAll(".gallery")) {
    const [search, order, count, more, list] = ["input", "select", "output", "button", ".cards"].map((selector) =>
      gallery.querySelector(selector),
    );
    const cards = [...list.children].map((element) => ({
      element,
      text: element.textContent,
      ranks: JSON.parse(element.dataset.ranks),
    }));
    let limit = FIRST;
    let marked = [];

    const update = () => {
      const query = search.value.trim();
      const pattern = new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/\s+/g, "\\s+"), "gi");
      const rank = (card) => card.ranks[order?.selectedIndex] ?? Number.MAX_VALUE;
      const matches = cards.filter((card) => card.text.search(pattern) >= 0).sort((a, b) => rank(a) - rank(b));
      const shown = matches.slice(0, limit).map((card) => card.element);
      cards.forEach((card) => (card.element.hidden = true));
      shown.forEach((element) => (element.hidden = false));
      list.prepend(...shown);
      count.textContent = query ? `${matches.length} of ${cards.length} match` : `${shown.length} of ${cards.length}`;
      more.hidden = matches.length <= limit;
      marked.forEach((range) => found.delete(range));
      marked = found && query ? shown.flatMap((element) => occurrences(element, pattern)) : [];
      marked.forEach((range) => found.add(range));
    };
    const restart = () => {
      limit = FIRST;
      update();
    };
    search.addEventListener("input", restart);
    order?.addEventListener("change", restart);
    more.addEventListener("click", () => {
      limit += MORE;
      update();
    });
    update();
  }

  // A link to a folded section opens it.
  addEventListener("hashchange", () => document.querySelector(":target > details")?.setAttribute("open", ""));
})();
