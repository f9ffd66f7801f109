// Counts by the hour or the day: a chart for each line and zone of a camera.

import { byId, element } from "../page/dom.js";
import { chart } from "./chart.js";
import { explain, fill, keyedList, link, offer } from "./parts.js";
import { repeat, successiveSignals } from "./polling.js";
import { cameraNamed, counts, countsCsv, known, total } from "./service.js";
import { capital, dayFrom, dayName, dayValue, midnight, shortDay } from "./wording.js";

const DAYS = { hour: 1, day: 30 }; // that a chart spans
const HOUR_MS = 3_600_000;
const POLL_MS = 5000;

const form = byId("count-filter");
const fields = form.elements;

export function show(query, signal) {
  const nextSignal = successiveSignals(signal);
  const today = () => dayValue(new Date());

  function choose() {
    fields.day.max = today();
    if (!fields.day.validity.valid) return;
    const choice = Object.fromEntries(new FormData(form));
    history.replaceState(null, "", link("counts", { ...choice, day: choice.day !== today() && choice.day }));
    byId("counts-later").disabled = choice.day === today();
    follow(choice, nextSignal(), (day) => (location.hash = link("counts", { ...choice, by: "hour", day: dayValue(day) })));
  }

  function step(direction) {
    const day = midnight(dayFrom(fields.day.value || today()), direction * DAYS[fields.by.value]);
    fields.day.value = dayValue(new Date(Math.min(day, new Date())));
    choose();
  }

  const counting = known.cameras.find((camera) => Object.keys(camera.counts).length);
  offer(fields.camera, known.cameras.map((camera) => camera.name), query.camera ?? counting?.name);
  offer(fields.label, [], query.label, "All objects");
  fields.by.value = query.by ?? "hour";
  fields.day.value = query.day ?? today();
  form.hidden = !fields.camera.value;
  form.onsubmit = (event) => event.preventDefault();
  form.onchange = choose;
  byId("counts-earlier").onclick = () => step(-1);
  byId("counts-later").onclick = () => step(1);
  choose();
}

function follow({ camera, label, by, day }, signal, openDay) {
  const edges = periodEdges(by, dayFrom(day));
  const query = { camera, by, since: edges[0].toISOString(), until: edges.at(-1).toISOString() };
  const list = keyedList(byId("charts"), ([place]) => place, ([place]) => chart(place, by, by === "day" && openDay));

  async function load(round) {
    const rows = camera ? await counts(query, round) : [];
    const labels = rows.map((row) => row.label).sort();
    offer(fields.label, labels, label, "All objects");
    const places = [...Map.groupBy(rows, (row) => row.place)];
    list(places).forEach((card, at) => card.plot(periods(edges, places[at][1], label)));
    byId("counts-csv").disabled = !rows.length;
    explainEmptiness(rows.length, camera);
  }

  const showFailure = (error) => explain(byId("counts-empty"), "offline", "The counts could not be loaded", capital(error.message));
  fill(byId("counts-span"), by === "hour" ? dayName(edges[0]) : `${shortDay(edges[0])} to ${shortDay(edges.at(-2))}`);
  byId("counts-csv").onclick = () => download(query, `${camera} ${day} by ${by}.csv`).catch(showFailure);
  repeat(POLL_MS, signal, load, showFailure);
}

// When each period starts, and when the last one ends.
function periodEdges(by, lastDay) {
  if (by === "day") return Array.from({ length: DAYS.day + 1 }, (_, at) => midnight(lastDay, at + 1 - DAYS.day));
  const [start, end] = [midnight(lastDay), midnight(lastDay, 1)];
  return [...Array.from({ length: Math.ceil((end - start) / HOUR_MS) }, (_, at) => new Date(+start + at * HOUR_MS)), end];
}

function periods(edges, rows, label) {
  const directions = ["forward", "backward", "enter"].filter((direction) => rows.some((row) => row.direction === direction));
  const byPeriod = Map.groupBy(rows, (row) => edges.findLastIndex((edge) => edge <= new Date(row.start)));
  return edges.slice(0, -1).map((start, at) => {
    const own = byPeriod.get(at) ?? [];
    const wanted = own.filter((row) => !label || row.label === label);
    return {
      start,
      end: edges[at + 1],
      counts: Object.fromEntries(directions.map((direction) => [direction, total(wanted, direction)])),
      watchedSeconds: Math.max(0, ...own.map((row) => row.watched_seconds)),
    };
  });
}

function explainEmptiness(rowCount, cameraName) {
  const [empty, camera] = [byId("counts-empty"), cameraNamed(cameraName)];
  const action = (text, href) => element("a", { className: "button primary", href }, text);
  if (rowCount) empty.hidden = true;
  else if (!cameraName) explain(empty, "chart", "Nothing is counted yet", "Counts begin with a camera.", action("Go to cameras", link("cameras")));
  else if (camera && !Object.keys({ ...camera.lines, ...camera.zones }).length) {
    const draw = action("Draw one", link("editor", { camera: cameraName }));
    explain(empty, "chart", "Nothing is counted yet", "This camera needs a line or a zone.", draw);
  } else explain(empty, "chart", "Not watched", "No line or zone of this camera was being watched in that time.");
}

async function download(query, fileName) {
  const href = URL.createObjectURL(await countsCsv(query));
  element("a", { href, download: fileName }).click();
  URL.revokeObjectURL(href);
}
