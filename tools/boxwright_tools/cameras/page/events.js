// The history of events, to filter. New ones come in at the top.

import { byId, element } from "../page/dom.js";
import { loadLabels } from "./camera-form.js";
import { USUAL_KINDS, eventList } from "./event-list.js";
import { explain, link, offer } from "./parts.js";
import { repeat, successiveSignals } from "./polling.js";
import { events, known } from "./service.js";
import { capital, dayFrom, midnight } from "./wording.js";

const PAGE = 50;
const POLL_MS = 2000;
const TYPING_MS = 250;

const form = byId("event-filter");
const fields = form.elements;

export function show(query, signal) {
  const nextSignal = successiveSignals(signal);
  let typing;

  function search() {
    const filter = Object.fromEntries(new FormData(form));
    history.replaceState(null, "", link("events", filter));
    offerPlaces(filter.camera, filter.place);
    follow(filter, nextSignal());
  }

  for (const key of ["text", "event", "day"]) fields[key].value = query[key] ?? "";
  offer(fields.camera, known.cameras.map((camera) => camera.name), query.camera, "All cameras");
  offerPlaces(query.camera, query.place);
  offer(fields.label, [], query.label, "All objects");
  loadLabels().then((labels) => offer(fields.label, labels.sort(), fields.label.value, "All objects"));
  form.onsubmit = (event) => event.preventDefault();
  form.oninput = ({ target }) => {
    if (target === fields.camera) fields.place.value = "";
    clearTimeout(typing);
    typing = setTimeout(() => signal.aborted || search(), target === fields.text ? TYPING_MS : 0);
  };
  search();
}

function offerPlaces(cameraName, chosen) {
  const cameras = known.cameras.filter((camera) => !cameraName || camera.name === cameraName);
  offer(fields.place, cameras.flatMap((camera) => Object.keys({ ...camera.lines, ...camera.zones })), chosen, "All places");
}

function follow(filter, signal) {
  const list = eventList(byId("event-list"), signal);
  const { day, ...query } = filter;
  // A plate may have been read on a car that crossed no line.
  Object.assign(query, { limit: PAGE, event: filter.event || (filter.text.trim() ? "" : USUAL_KINDS) });
  if (day) [query.since, query.until] = [0, 1].map((daysOn) => midnight(dayFrom(day), daysOn).toISOString());
  let [shown, next, paged] = [[], null, false];

  function render() {
    list(shown);
    byId("older-events").hidden = !next;
    explainEmptiness(shown.length, Object.values(filter).some(Boolean));
  }

  async function loadNewest(round) {
    const page = await events(query, round);
    const fresh = new Set(page.events.map((event) => event.id));
    const older = shown.filter((event) => !fresh.has(event.id));
    const joins = older.length < shown.length;
    // A list that is being read further down is not replaced. One that is not stays a page long.
    const reading = paged || scrollY > 0;
    if (reading && joins) shown = [...page.events, ...older];
    else if (scrollY === 0 || !shown.length) [shown, next, paged] = [page.events, page.next, false];
    render();
  }

  async function loadOlder() {
    const before = next;
    const page = await events({ ...query, before }, signal);
    if (before === next) [shown, next, paged] = [[...shown, ...page.events], page.next, true];
    render();
  }

  function showFailure(error) {
    if (!shown.length) explain(byId("events-empty"), "offline", "The events could not be loaded", capital(error.message));
  }

  byId("older-events").hidden = byId("events-empty").hidden = true;
  byId("older-events").onclick = () => loadOlder().catch(showFailure);
  repeat(POLL_MS, signal, loadNewest, showFailure);
}

function explainEmptiness(shown, filtered) {
  const empty = byId("events-empty");
  if (shown) empty.hidden = true;
  else if (filtered) explain(empty, "bell", "No event matches", "", element("a", { href: link("events") }, "Clear the filters"));
  else explain(empty, "bell", "Nothing has happened yet", "Crossings, visits to zones and alerts appear here as they happen.");
}
