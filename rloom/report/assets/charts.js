// Draws each chart as it comes into view, so that a page with many opens at once.
(() => {
  const options = {
    responsive: true,
    displaylogo: false,
    typesetMath: false,
    // By name, so that no button that Plotly may add sends the data anywhere.
    modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
  };

  function theme() {
    const style = getComputedStyle(document.documentElement);
    const [ink, soft, rule, panel, family] = ["ink", "soft", "rule", "panel", "font"].map((name) =>
      style.getPropertyValue(`--${name}`).trim(),
    );
    const title = { standoff: 6, font: { size: 11 } };
    const axis = { gridcolor: rule, zerolinecolor: rule, automargin: true, ticklabelstandoff: 4, title };
    const layout = {
      font: { family, size: 11, color: soft },
      paper_bgcolor: panel,
      plot_bgcolor: panel,
      margin: { l: 48, r: 8, t: 26, b: 38 },
      xaxis: { ...axis, spikethickness: 1, spikecolor: soft },
      yaxis: axis,
      bargap: 0.05,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal", tracegroupgap: 0 },
      hoverlabel: { bgcolor: panel, bordercolor: rule, font: { family, color: ink }, namelength: -1 },
      modebar: { bgcolor: panel, color: soft, activecolor: ink },
    };
    return { layout };
  }

  function draw(plot) {
    const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
    Plotly.react(plot, data, { ...layout, template: theme() }, options);
  }

  const plots = [...document.querySelectorAll(".plot")];
  const watcher = new IntersectionObserver(
    (entries) => {
      for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
        watcher.unobserve(target);
        setTimeout(draw, 0, target); // one to a task, so that the page answers in between
      }
    },
    { rootMargin: "150px" },
  );
  plots.forEach((plot) => watcher.observe(plot));
  addEventListener("beforeprint", () => plots.filter((plot) => !plot.closest("details:not([open])")).forEach(draw));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () =>
    plots.filter((plot) => plot.data).forEach(draw),
  );
})();
