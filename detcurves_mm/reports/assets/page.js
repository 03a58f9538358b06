'use strict';

const COLORS = ['#2563a8', '#e07b00', '#2e8b57', '#c8402f', '#8459b3', '#7a5548', '#5b6670'];
const PLOTLY_CONFIG = {
  responsive: true,
  displaylogo: false,
  typesetMath: false,
  modeBarButtons: [['zoom2d', 'pan2d', 'resetScale2d', 'toImage']],
};

const readEmbeddedJson = (element) => JSON.parse(element.querySelector('script').textContent);

function drawChart(element, traces, { title, xaxis, yaxis, ...layout }) {
  const buildAxis = ({ title: text, ...options } = {}) => ({
    title: { text, standoff: 8 }, automargin: true, gridcolor: '#e8edf2', ...options,
  });
  Plotly.react(element, traces, {
    title: { text: title, font: { size: 15 } },
    xaxis: buildAxis(xaxis),
    yaxis: buildAxis(yaxis),
    height: 360,
    margin: { l: 55, r: 15, t: 40, b: 45 },
    font: { family: 'system-ui, sans-serif', size: 12, color: '#1d2329' },
    colorway: COLORS,
    hovermode: 'closest',
    hoverlabel: { namelength: -1, bgcolor: 'white', font: { color: '#1d2329' } },
    legend: { orientation: 'h', y: 0, yref: 'container', yanchor: 'bottom' },
    ...layout,
  }, PLOTLY_CONFIG);
}

function computePoints({ score, tp, fp, gtCount, imageCount }) {
  return score.map((threshold, i) => ({
    threshold,
    precision: tp[i] / (tp[i] + fp[i]),
    recall: tp[i] / Math.max(gtCount, 1),
    f1: 2 * tp[i] / (tp[i] + fp[i] + gtCount),
    fppi: fp[i] / Math.max(imageCount, 1),
  }));
}

function drawCurveCharts(element, curves) {
  const buildTraces = (xKey, yKey, shape, transformX = (x) => x) => curves.map((curve) => {
    const points = computePoints(curve);
    return {
      name: curve.name,
      x: points.map((point) => transformX(point[xKey])),
      y: points.map((point) => point[yKey]),
      hovertext: points.map((point) => [
        `threshold ${point.threshold}`,
        `precision ${point.precision.toFixed(4)}`,
        `recall ${point.recall.toFixed(4)}`,
        `F1 ${point.f1.toFixed(4)}`,
        `FP per image ${Number(point.fppi.toPrecision(3))}`,
      ].join('<br>')),
      hoverinfo: curves.length > 1 ? 'text+name' : 'text',
      mode: points.length > 30 ? 'lines' : 'lines+markers',
      line: { shape, width: 2 },
      marker: { size: 5 },
    };
  });
  const buildRateAxis = (title) => ({ title, autorangeoptions: { include: [0, 1.02] } });
  const drawPanel = (selector, title, traces, xaxis, yTitle) => drawChart(
    element.querySelector(selector),
    traces,
    { title, xaxis, yaxis: buildRateAxis(yTitle), hoverdistance: -1 },
  );

  // A log axis has no 0, so points without false positives are drawn one decade below minExponent.
  const minExponent = -Math.ceil(Math.log10(Math.max(curves[0]?.imageCount ?? 1, 1)));
  const exponents = Array.from({ length: 7 - minExponent }, (_, i) => minExponent + i);
  const toLogScale = (fppi) => (fppi ? Math.log10(fppi) : minExponent - 1);
  drawPanel('.roc', 'ROC', buildTraces('fppi', 'recall', 'linear', toLogScale), {
    title: 'False positives per image (log scale)',
    tickvals: [toLogScale(0), ...exponents],
    ticktext: ['0', ...exponents.map((exponent) => String(Number(`1e${exponent}`)))],
    autorangeoptions: { include: [toLogScale(0), 0] },
    zeroline: false,
  }, 'True positive rate');
  const prTraces = buildTraces('recall', 'precision', 'vh');
  drawPanel('.pr', 'Precision and recall', prTraces, buildRateAxis('Recall'), 'Precision');
  drawPanel('.f1', 'F1', buildTraces('threshold', 'f1', 'hv'), { title: 'Score threshold' }, 'F1');
}

// The first click sorts text ascending and numbers descending. n/a always sorts last.
function sortTableByColumn(header) {
  const isText = header.classList.contains('text');
  const previousOrder = header.getAttribute('aria-sort');
  const isAscending = previousOrder ? previousOrder === 'descending' : isText;
  const body = header.closest('table').tBodies[0];
  const { compare } = new Intl.Collator('en', { numeric: true });
  const entries = [...body.rows].map((row) => {
    const text = row.cells[header.cellIndex].textContent;
    return { row, text, number: isText ? 0 : parseFloat(text.replaceAll(',', '')) };
  });
  entries.sort((a, b) => {
    if (isNaN(a.number) !== isNaN(b.number)) return isNaN(a.number) ? 1 : -1;
    const order = isText ? compare(a.text, b.text) : a.number - b.number;
    return isAscending ? order : -order;
  });
  for (const { row } of entries) body.append(row);
  for (const cell of header.parentNode.cells) cell.removeAttribute('aria-sort');
  header.setAttribute('aria-sort', isAscending ? 'ascending' : 'descending');
}

for (const header of document.querySelectorAll('th')) {
  header.addEventListener('click', () => sortTableByColumn(header));
}
for (const element of document.querySelectorAll('.chart')) {
  const { traces, layout } = readEmbeddedJson(element);
  drawChart(element, traces, layout);
}
for (const element of document.querySelectorAll('.curves')) {
  const views = readEmbeddedJson(element);
  const menu = element.querySelector('select');
  const drawSelectedView = () => drawCurveCharts(element, views[menu.selectedIndex] ?? []);
  menu.addEventListener('change', drawSelectedView);
  drawSelectedView();
}
